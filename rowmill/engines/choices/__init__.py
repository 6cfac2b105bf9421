"""How a model's log probabilities become a label. Every engine counts in the same way."""
