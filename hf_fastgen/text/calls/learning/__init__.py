"""Learns the format of tool calls from a chat template, by having it render sample calls."""
