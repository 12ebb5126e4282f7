"""Makes a `Job` of a call that transformers' `generate` is preparing."""
