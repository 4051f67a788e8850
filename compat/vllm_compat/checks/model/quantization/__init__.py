"""Judge a quantized model's config and tensors, by loading them for a described card."""
