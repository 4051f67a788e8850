"""Write a standalone script for each finding."""
