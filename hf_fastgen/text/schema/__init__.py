"""What is known of a JSON schema without compiling it: its parts, its formats, and whether a value fits."""
