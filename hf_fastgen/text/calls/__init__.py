"""The formats in which models write tool calls, and the reader of a reply that may have some."""
