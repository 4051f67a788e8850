"""A running server, held against its checkpoint or against another server."""
