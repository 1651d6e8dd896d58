"""Models whose distributions come out of a neural network."""
