"""What users call: `install` and the hooks that it puts on transformers, `stream`, `explain` and `score`."""
