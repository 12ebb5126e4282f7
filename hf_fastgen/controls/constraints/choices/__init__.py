"""Limits an answer to the entries of a list."""
