"""The fill-mask pipeline. A mode makes a task of each text, and one reader batches the queries of all tasks."""
