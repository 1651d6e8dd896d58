"""Whole jobs: opening a saved model, and the demonstration."""
