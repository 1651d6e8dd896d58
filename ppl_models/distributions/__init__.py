"""Pyro distributions that the stories need and Pyro lacks."""
