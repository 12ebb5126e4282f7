"""Work on many inputs at once: the two pipelines, and `score`."""
