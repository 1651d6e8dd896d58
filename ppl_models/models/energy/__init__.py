"""Energy-based models: p(x) = exp(-energy(x)) / Z."""
