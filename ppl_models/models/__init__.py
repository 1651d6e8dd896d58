"""One module for each family: its Pyro story first, then its estimators."""
