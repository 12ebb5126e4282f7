"""Stopping criteria that end each row by itself."""
