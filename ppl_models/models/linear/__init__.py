"""Linear latent models: x = mean + loadings @ code + noise."""
