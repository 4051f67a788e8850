"""Execute statements and expressions on abstract values."""
