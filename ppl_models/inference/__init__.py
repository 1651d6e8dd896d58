"""The engines. Each works through the `Family` interface and knows no particular model."""
