"""One module a check. Each turns observations of a cell into an `Outcome`."""
