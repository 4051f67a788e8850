"""The user's HTTP requests, sent through each release's own server."""
