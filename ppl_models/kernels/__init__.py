"""Numerics on tensors. Nothing here knows a model, a prior or a frame."""
