"""Processors that forbid tokens, so that the text avoids some words or has a given form."""
