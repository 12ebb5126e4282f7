"""Bans words however they are spelled in tokens."""
