"""Beam search: its loop, its scorer, and the variants with groups or forced words."""
