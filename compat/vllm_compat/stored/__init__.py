"""Results that an earlier run wrote: read, merge and compare them."""
