"""Compiles a JSON schema to a grammar in llguidance's Lark syntax."""
