"""What can be asked of a masked text. Each mode makes a generator that queries the model."""
