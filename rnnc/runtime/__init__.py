"""What runs when a model is called, saved or loaded."""
