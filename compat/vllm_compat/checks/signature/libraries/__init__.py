"""Models of the built-ins and library functions that clients use in guards."""
