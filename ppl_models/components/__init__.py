"""Distributions over a row, batched over states. Single distributions and mixtures are built from the same ones."""
