"""Learns how a chat template writes tool calls, and reads such calls in a reply."""
