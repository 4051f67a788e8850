"""Install a client beside a release, and run it for real."""
