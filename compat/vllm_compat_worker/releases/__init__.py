"""What differs between vLLM releases, told apart by feature and never by version."""
