"""Applies the processors to a step's logits, and picks each row's token."""
