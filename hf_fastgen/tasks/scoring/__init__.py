"""The passes of `score`, which compute each common prefix once."""
