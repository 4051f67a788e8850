"""Rules that decide whose fault a crash is, beyond those that hold for every check."""
