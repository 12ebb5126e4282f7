"""Records the tensor operations of a decoding step, and runs them again without the model's Python."""
