"""The bytes of tokens, and what can be found in them: words, thoughts and turns."""
