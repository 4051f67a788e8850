"""The values that the analysis works with, and the faults that it finds."""
