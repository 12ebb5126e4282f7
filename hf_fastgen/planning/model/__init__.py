"""What is known of a model: its limits, its tested traits, and whose code it runs."""
