"""Factor analysis of complete rows without EM. Given the noise variances, the best loadings are eigenvectors."""

import numpy as np

from ppl_models.kernels.spectrum import Scatter

MOST_NEWTON_COLUMNS = 48


class _Profile:
    """Minus twice the log posterior per row as a function of the log noise variances, with the best loadings."""

    def __init__(self, correlation: np.ndarray, q: int, extra: np.ndarray, logs: np.ndarray) -> None:
        units = np.exp(-0.5 * logs)
        values, vectors = np.linalg.eigh(correlation * units * units[:, None])
        self.logs, self.pull, cut = logs, extra * units**2, len(values) - min(q, int((values > 1).sum()))
        self.rest, self.top, self.rest_axes, self.top_axes = (
            values[:cut],
            values[cut:],
            vectors[:, :cut],
            vectors[:, cut:],
        )
        self.value = (logs + self.pull).sum() + self.rest.sum() + np.log(self.top).sum() + len(self.top)

    def slope(self) -> np.ndarray:
        return self.rest_axes**2 @ (1 - self.rest) - self.pull

    def curvature(self) -> np.ndarray:
        axes, rest, top = self.rest_axes, self.rest, self.top[:, None]
        pairs = (self.top_axes[:, :, None] * axes[:, None]).reshape(len(axes), -1)
        coupling = ((rest - 1) * (rest + top) / np.minimum(rest - top, -1e-9)).ravel()
        return (axes * rest) @ axes.T * (axes @ axes.T) + (pairs * coupling) @ pairs.T + np.diag(self.pull)


def newton_uniquenesses(
    correlation: np.ndarray, q: int, extra: np.ndarray, least: np.ndarray, start: np.ndarray, tol: float, most: int
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Newton's method on the profile likelihood of factor analysis (Jennrich and Robinson 1969).

    Args:
        extra: the prior's scatter for each column, per row.
        least: the floor of the uniquenesses.

    Returns:
        The uniquenesses, the log posterior per row after each step up to a constant, and whether they converged.
    """
    floor = np.log(least)
    here = _Profile(correlation, q, extra, np.maximum(np.log(start), floor))
    history, converged = [here.value], False
    while not converged and len(history) < most:
        slope, curvature = here.slope(), here.curvature()
        if (held := (here.logs <= floor) & (slope > 0)).any():
            slope[held], curvature = 0, curvature * ~(held | held[:, None])
        bends, ways = np.linalg.eigh(curvature)
        along = slope @ ways
        step = ways @ (-along / np.maximum(np.abs(bends), np.abs(along) / 2 + 1e-12))
        converged = -slope @ step < tol / 100
        for shrink in (1, 0.3, 0.1, 0.01, 0.001):
            there = _Profile(correlation, q, extra, np.maximum(here.logs + shrink * step, floor))
            if there.value <= here.value:
                here = there
                history.append(here.value)
                break
        else:
            break
    return np.exp(here.logs), -0.5 * np.array(history), bool(converged)


def alternate(
    scatter: Scatter, q: int, extra: np.ndarray, least: np.ndarray, tol: float, most: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray, bool]:
    """Take turns at one power step for the loadings and at giving the noise what they leave, which suits many columns.

    Returns:
        The noise variances, the loadings, and the rest as ``newton_uniquenesses`` does.
    """
    whole, history, converged = scatter.variances + extra, [-np.inf], False
    noise, span = np.maximum(whole / 2, least), scatter.sketch(min(q + 2, len(whole)))
    while not converged and len(history) <= most:
        sd = np.sqrt(noise)
        values, axes, span = scatter.power_step(span / sd, 1 / sd)
        values, span = np.maximum(values[:q], 1 + 1e-6), span * sd
        history.append(-0.5 * (np.log(noise).sum() + (whole / noise).sum() + (np.log(values) + 1 - values).sum()))
        converged = abs(history[-1] - history[-2]) < tol / 10
        # The images are a step ahead of the axes, and explain less than a column's variance even if those are rough.
        loadings, best = span[:q] * (np.sqrt(values - 1) / values)[:, None], (noise, axes[:q])
        noise = np.maximum(whole - np.einsum("qd,qd->d", loadings, loadings), least)
    return best[0], (best[1] * np.sqrt(values - 1)[:, None] * sd).T, np.array(history[1:]), converged
