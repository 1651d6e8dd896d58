"""Rotations of standardised loadings (..., D, Q), with R's conventions.

Each gives the matrix M for which ``loadings @ M`` is the pattern. The factors then have the correlations (M' M)^-1.
Each climbs from the identity, so that loadings which have been aligned keep their order and signs.
"""

from collections.abc import Callable

import numpy as np

Criterion = Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]]
_STEPS, _STARTS = 1500, 8


def _total(values: np.ndarray) -> np.ndarray:
    return values.sum((-1, -2), keepdims=True)


def _descend(criterion: Criterion, retract: Callable[[np.ndarray], np.ndarray], loadings: np.ndarray) -> np.ndarray:
    """Gradient projection (Jennrich 2001, 2002). ``criterion`` gives its value, and its slope along the constraint."""
    q = loadings.shape[-1]
    point = np.broadcast_to(np.eye(q), (*loadings.shape[:-2], q, q))
    value, slope = criterion(point)
    step, precision = np.ones_like(value), 1e-18 if value.size <= _STARTS else 1e-10  # draws need fewer digits
    for _ in range(_STEPS):
        promised = 0.25 * step * _total(slope**2)
        if not (promised > precision).any():
            break
        trial = retract(point - step * slope)
        trial_value, trial_slope = criterion(trial)
        better = trial_value < value - promised
        point, slope = np.where(better, trial, point), np.where(better, trial_slope, slope)
        value, step = np.where(better, trial_value, value), np.where(better, 1.3 * step, step / 2)
    return point


def _orthogonal(matrices: np.ndarray) -> np.ndarray:
    left, _, right = np.linalg.svd(matrices)
    return left @ right


def _unit(values: np.ndarray, axis: int) -> np.ndarray:
    return values / np.maximum(np.linalg.norm(values, axis=axis, keepdims=True), 1e-12)


def varimax(loadings: np.ndarray) -> np.ndarray:
    """Orthogonal, with Kaiser's normalisation."""
    rows = _unit(loadings, -1)

    def criterion(turn: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        pattern = rows @ turn
        excess = pattern**2 - (pattern**2).mean(-2, keepdims=True)
        inner = pattern.mT @ (pattern * excess)
        return -_total(excess**2) / 4, turn @ (inner.mT - inner) / 2

    return _descend(criterion, _orthogonal, loadings)


def promax(loadings: np.ndarray) -> np.ndarray:
    """Varimax, then the oblique factors that best match the fourth power of its loadings."""
    turn = varimax(loadings)
    pattern = loadings @ turn
    shear = np.linalg.pinv(pattern, 1e-30) @ (pattern * np.abs(pattern) ** 3)
    return turn @ (shear * np.linalg.norm(np.linalg.inv(shear), axis=-1)[..., None, :])


def oblimin(loadings: np.ndarray) -> np.ndarray:
    """Direct oblimin with gamma = 0, also called quartimin, without normalisation."""

    def criterion(axes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        inverse = np.linalg.inv(axes)
        pattern = loadings @ inverse.mT
        others = (pattern**2).sum(-1, keepdims=True) - pattern**2
        slope = -(pattern.mT @ (pattern * others) @ inverse).mT
        return _total(pattern**2 * others) / 4, slope - axes * (axes * slope).sum(-2, keepdims=True)

    return np.linalg.inv(_descend(criterion, lambda axes: _unit(axes, -2), loadings)).mT


ROTATIONS = {"varimax": varimax, "promax": promax, "oblimin": oblimin}


def settle(loadings: np.ndarray, rotation: str) -> np.ndarray:
    """The orthogonal matrix after which ``rotation`` finds its best optimum, largest factor first and pointing up."""
    q = loadings.shape[-1]
    starts = np.concatenate([np.eye(q)[None], _orthogonal(np.random.default_rng(0).normal(size=(_STARTS - 1, q, q)))])
    turns = starts @ varimax(loadings @ starts)
    turn = turns[((_unit(loadings, -1) @ turns) ** 2).var(-2).sum(-1).round(10).argmax()]
    pattern = loadings @ turn @ ROTATIONS[rotation](loadings @ turn)
    return (turn * np.where(pattern.sum(0) < 0, -1, 1))[:, np.argsort(-(pattern**2).sum(0), kind="stable")]
