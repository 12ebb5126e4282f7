"""Holds an answer to a regex, a grammar or a JSON schema, which llguidance matches."""
