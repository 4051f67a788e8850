"""The sizes of a miniature. Plain dicts, no libraries."""
