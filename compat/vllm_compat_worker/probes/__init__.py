"""The functions that `protocol` declares. Reproductions call these same functions."""
