"""Find the faults of a checkpoint's own files, at full size, and say what caused them."""
