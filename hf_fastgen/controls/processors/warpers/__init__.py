"""The processors that cut a distribution before a token is drawn from it."""
