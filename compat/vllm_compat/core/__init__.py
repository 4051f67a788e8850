"""Errors, files, settings and results, which every other part uses."""
