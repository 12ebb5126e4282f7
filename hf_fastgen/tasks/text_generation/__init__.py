"""Lists in the text-generation pipeline: which prompts share a batch, and what their results hold."""
