"""Everything between a batch and its logits: the runner, its caches, recordings and kernels."""
