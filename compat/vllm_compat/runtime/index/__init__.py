"""The package index: which releases exist, and what is inside their wheels."""
