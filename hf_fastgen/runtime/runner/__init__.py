"""Feeds the model: first the prompts, and then each step's tokens."""
