"""Reads OpenAI's requests and writes its replies."""
