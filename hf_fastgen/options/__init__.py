"""Declares each option once, checks its value, and works out what holds for a call and for each row."""
