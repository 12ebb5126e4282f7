"""Speculation. Proposers guess the next tokens, and the verifier feeds the guesses in one pass."""
