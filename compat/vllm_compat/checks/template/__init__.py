"""Find what a chat template does to conversations."""
