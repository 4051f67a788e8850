"""Carry results over from one release to the next, and between processes."""
