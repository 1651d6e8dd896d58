"""Bayesian and Markov networks over discrete variables."""
