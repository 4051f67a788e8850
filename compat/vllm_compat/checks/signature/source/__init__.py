"""Read the client's modules and the release's."""
