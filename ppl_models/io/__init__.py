"""Tables to tensors and back, the saved-model file, and the bundled data sets."""
