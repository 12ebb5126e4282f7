"""What shapes the text: logits processors, constraints, stopping criteria and the draw."""
