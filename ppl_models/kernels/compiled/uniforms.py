"""Uniform random numbers in bulk."""

import numpy as np

from ppl_models.kernels.compiled import bare_kernel


@bare_kernel
def uniform_at(seed: int, i: int, bits: int = 53) -> float:
    """Number ``i`` of SplitMix64, whose numbers do not wait for each other, cut to this many bits."""
    z = np.uint64(seed) + np.uint64(i) * np.uint64(0x9E3779B97F4A7C15)
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((z ^ (z >> np.uint64(31))) >> np.uint64(64 - bits)) * (1.0 / (1 << bits))


@bare_kernel
def fill_uniform(out: np.ndarray, seed: int, bits: int) -> None:
    for i in range(len(out)):
        out[i] = uniform_at(seed, i, bits)
