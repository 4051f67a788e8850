"""Requests as users have them, and the fields that releases declare."""
