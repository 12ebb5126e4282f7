"""Holds a reply to its tools: the grammar of a call, that of the reply around it, and their processor."""
