"""Start a release's real CUDA platform for a card that is only described. No kernel runs."""
