"""How far importance weights can be trusted."""

import numpy as np


def pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' upper tail, as in Pareto-smoothed importance sampling (Vehtari et al. 2024).

    Above 0.7, the proposal misses regions that matter. The estimator is that of Zhang and Stephens 2009.
    """
    n = int(np.ceil(min(len(log_weights) / 5, 3 * len(log_weights) ** 0.5)))
    if n < 5:
        return float("nan")
    top = np.exp(np.sort(log_weights)[-n - 1 :] - log_weights.max())
    excess = top[1:] - top[0]
    if (quartile := excess[int(n / 4 + 0.5) - 1]) <= 0:  # all weights are equal, or a few leave the rest at zero
        return 0.0 if top[0] > 0.5 else float("inf")
    points = 30 + int(n**0.5)
    rates = 1 / excess[-1] + (1 - np.sqrt(points / (np.arange(1, points + 1) - 0.5))) / (3 * quartile)
    shapes = np.log1p(-rates[:, None] * excess).mean(1)
    profile = n * (np.log(-rates / shapes) - shapes - 1)
    rate = np.average(rates, weights=np.exp(profile - profile.max()))
    return float((n * np.log1p(-rate * excess).mean() + 5) / (n + 10))  # shrunk slightly towards one half
