"""What counts as a break: calls, overrides and patches that do not fit the release."""
