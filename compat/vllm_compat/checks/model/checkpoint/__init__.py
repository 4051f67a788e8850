"""Load a checkpoint at its real size, and find in its files why that went wrong."""
