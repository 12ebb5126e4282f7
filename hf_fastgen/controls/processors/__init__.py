"""Faster versions of stock's logits processors, and new penalties."""
