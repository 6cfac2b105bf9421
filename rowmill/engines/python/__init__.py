"""A function of the user's as the model."""
