"""Models of sequences: Markov chains, autoregressions and hidden Markov models."""
