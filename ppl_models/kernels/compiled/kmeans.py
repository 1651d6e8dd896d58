"""Weighted k-means, for starting points. It always runs on the CPU, on a sample, so it has no torch twin."""

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.lanes import WIDTH, if_at_least, read, splat, total, write


@kernel
def _approach(
    points: np.ndarray, centre: np.ndarray, k: int, weights: np.ndarray, old: np.ndarray, new: np.ndarray
) -> float:
    """Let each point move to centre ``k`` if that is nearer, and return the weighted sum of squared distances.

    ``old`` and ``new`` have two rows: each point's squared distance and its centre.
    """
    inertia = splat(0.0)
    for start in range(0, points.shape[1], WIDTH):
        distance = splat(0.0)
        for j in range(len(points)):
            step = read(points, j, start) - centre[j]
            distance += if_at_least(step, step, step * step, 0.0)
        before = read(old, 0, start)
        after = if_at_least(distance, before, before, distance)
        write(new, 1, start, if_at_least(distance, before, read(old, 1, start), float(k)))
        write(new, 0, start, after)
        inertia += after * read(weights, 0, start)
    return total(inertia)


@kernel
def _recentre(
    points: np.ndarray, weights: np.ndarray, nearest: np.ndarray, k: int, room: np.ndarray, centre: np.ndarray
) -> None:
    for i in range(points.shape[1]):
        room[0, i] = weights[0, i] if nearest[1, i] == k else 0.0
    for j in range(len(points)):
        mass, moment = splat(1e-300), splat(0.0)
        for start in range(0, points.shape[1], WIDTH):
            value, share = read(points, j, start), read(room, 0, start)
            mass += if_at_least(value, value, share, 0.0)
            moment += if_at_least(value, value, share * value, 0.0)
        centre[j] = total(moment) / total(mass)


@kernel
def cluster(points: np.ndarray, weights: np.ndarray, uniforms: np.ndarray, passes: int) -> np.ndarray:
    """Seed by greedy k-means++, refine by Lloyd's algorithm, and return each point's cluster.

    Args:
        points: centred, shape (features, n). Distances skip a NaN.
        weights: shape (1, n).
        uniforms: the randomness, shape (clusters, candidates for each seed).
        passes: the most passes of Lloyd's algorithm.
    """
    d, n = points.shape
    centres = np.zeros((len(uniforms), d))
    nearest, trial, best, cumulative = np.full((2, n), 1e300), np.empty((2, n)), np.empty((2, n)), np.empty(n)
    seeded = 0
    for k in range(len(uniforms)):
        running = 0.0
        for i in range(n):
            running += weights[0, i] * (nearest[0, i] if k else 1.0)
            cumulative[i] = running
        if running == 0:  # fewer distinct points than clusters
            break
        lowest = np.inf
        for uniform in uniforms[k, : uniforms.shape[1] if k else 1]:
            chosen = min(np.searchsorted(cumulative, (1 - uniform) * running), n - 1)
            for j in range(d):
                centres[k, j] = 0.0 if np.isnan(points[j, chosen]) else points[j, chosen]
            inertia = _approach(points, centres[k], k, weights, nearest, trial)
            if inertia <= lowest:
                lowest, trial, best = inertia, best, trial
        nearest, best = best, nearest
        seeded += 1
    for _ in range(passes):
        for k in range(seeded):
            _recentre(points, weights, nearest, k, trial, centres[k])
        for i in range(n):
            nearest[0, i], best[0, i] = 1e300, nearest[1, i]
        for k in range(seeded):
            _approach(points, centres[k], k, weights, nearest, nearest)
        moved = 0
        for i in range(n):
            moved += best[0, i] != nearest[1, i]
        if moved * 100 <= n:
            break
    return nearest[1]
