"""From a matrix file or flags to the cells that a run tests."""
