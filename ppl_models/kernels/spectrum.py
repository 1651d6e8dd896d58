"""The covariance of a table, and the factor models that follow from its eigenvectors without EM."""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import torch

from ppl_models.kernels import gaussian
from ppl_models.kernels.chunks import chunks, sum_chunks
from ppl_models.kernels.rows import Rows

MOST_NEWTON_COLUMNS = 160
_MOST_EXACT = 400  # the side of a matrix beyond which a few leading eigenvectors are found by iteration
_MOST_COVARIED = 1000  # columns
_POWERS, _OVERSAMPLING = 12, 10


class Spectrum(NamedTuple):
    values: np.ndarray  # falling
    axes: np.ndarray  # (D, Q), orthonormal
    exact: bool


def _leading(matrix: np.ndarray, q: int) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[: -q - 1 : -1], 0), vectors[:, : -q - 1 : -1]


def _orthonormal(columns: np.ndarray) -> np.ndarray:
    return scipy.linalg.qr(columns, mode="economic", check_finite=False)[0]


class Scatter:
    """The weighted moments of rows, with gaps at the column's mean.

    A tall table keeps its ``covariance``. Any other keeps ``half``, whose product with itself would be that.
    """

    covariance: np.ndarray | None = None
    half: np.ndarray

    def __init__(self, rows: Rows) -> None:
        rows = rows.to("cpu")
        x, weights, (n, d) = rows.x.numpy(), rows.weights.numpy(), rows.x.shape
        self.total = float(weights.sum())
        self.complete, tall = not np.isnan(x[:16].sum()), d <= min(n, _MOST_COVARIED)
        if self.complete:
            self._measure(x, weights, tall)
            self.complete, self.cells = not np.isnan(self.variances.sum()), self.total * d
        if not self.complete:
            self._measure_with_gaps(x, weights, tall)

    def _measure(self, x: np.ndarray, weights: np.ndarray, tall: bool) -> None:
        origin, shares = x[0], weights / self.total  # about a row, a constant column has exactly no variance
        if not tall:
            self.half = x - origin
            shift = shares @ self.half
            self.half -= shift
            self.half *= np.sqrt(shares)[:, None]
            self.mean, self.variances = origin + shift, np.einsum("nd,nd->d", self.half, self.half)
            return
        shift, second = _sums_about(x, shares, origin)
        self.mean, self.covariance = origin + shift, second - shift[:, None] * shift
        self.variances = np.maximum(self.covariance.diagonal(), 0)

    def _measure_with_gaps(self, x: np.ndarray, weights: np.ndarray, tall: bool) -> None:
        seen, origin = ~np.isnan(x), np.nan_to_num(np.fmax.reduce(x))
        counts = np.einsum("n,nd->d", weights, seen)
        filled = np.where(seen, x - origin, 0.0)
        shift = weights @ filled / np.maximum(counts, 1e-300)
        filled -= shift
        filled *= seen
        filled *= np.sqrt(self.total / np.maximum(counts, 1e-300))  # so that the variances are the observed cells'
        self._measure(filled, weights, tall)
        self.mean, self.cells = origin + shift, float(counts.sum())

    @property
    def sd(self) -> np.ndarray:
        """Never zero: a constant column borrows the smallest of the others."""
        sd = np.sqrt(self.variances)
        return sd if sd.all() else np.where(sd > 0, sd, sd[sd > 0].min() if sd.any() else np.abs(self.mean).max() or 1)

    def leading(self, q: int, units: np.ndarray | None = None, rough: bool = False) -> Spectrum:
        """The ``q`` leading eigenvalues and eigenvectors of the covariance, with the columns measured in ``units``."""
        d = len(self.mean)
        inverse = np.ones((d, 1)) if units is None else 1 / units[:, None]
        side = d if self.covariance is not None else min(self.half.shape)
        if side > max(100 if rough else _MOST_EXACT, 8 * (q + _OVERSAMPLING)):
            return self._iterate(q, inverse, 3 if rough else _POWERS)
        if self.covariance is not None:
            return Spectrum(
                *_leading(self.covariance if units is None else self.covariance * inverse * inverse.T, q), True
            )
        half = self.half if units is None else self.half * inverse.T
        if len(half) >= d:
            return Spectrum(*_leading(half.T @ half, q), True)
        values, vectors = _leading(half @ half.T, q)
        spare = q - len(values)
        return Spectrum(
            np.pad(values, (0, spare)), _orthonormal(np.pad(vectors.T @ half, ((0, spare), (0, 0))).T), True
        )

    def _iterate(self, q: int, inverse: np.ndarray, powers: int) -> Spectrum:
        image = np.random.default_rng(0).standard_normal((len(inverse), q + _OVERSAMPLING))
        for _ in range(powers):
            basis = _orthonormal(image)
            scaled = (basis * inverse).T
            image = (
                inverse * (scaled @ self.half.T @ self.half if self.covariance is None else scaled @ self.covariance).T
            )
            values, turn = _leading(basis.T @ image, q)
            errors = np.linalg.norm(image @ turn - basis @ turn * values, axis=0)
            if exact := bool((errors <= 1e-7 * values + 1e-14 * values[0]).all()):
                break
        return Spectrum(values, _orthonormal(image @ turn), exact)

    def as_rows(self) -> Rows:
        """Two rows for each column, with the same total weight, mean and covariance."""
        values, axes, _ = self.leading(len(self.mean), self.sd)
        steps = (axes * np.sqrt(len(values) * values)).T * self.sd * (self.variances > 0)
        x = torch.from_numpy(self.mean + np.concatenate([steps, -steps]))
        return Rows(x, x.new_full((len(x),), self.total / len(x)))


def _sums_about(x: np.ndarray, shares: np.ndarray, origin: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted sums of the deviations from ``origin`` and of their products. Both are NaN if there is a gap."""
    n, d = x.shape
    cells, weights, centre = (torch.from_dlpack(part) for part in (x, shares[None], origin[None]))
    sums = sum_chunks(
        lambda part: gaussian.complete_moments(cells[part], weights[:, part], centre)._asdict(), chunks(n, d, d * d / 2)
    )
    return sums["first"][0].numpy(), sums["second"][0].numpy()


def condensed(rows: Rows, scatter: Scatter) -> Rows:
    """Fewer rows that have the same likelihood under every Gaussian: the complete ones give way to their moments."""
    enough = 4 * rows.x.shape[1]
    if scatter.complete:
        return scatter.as_rows().to(rows.x.device) if rows.n > enough else rows
    complete = ~rows.x.sum(1).isnan()
    if complete.sum() <= max(enough, rows.n / 8):
        return rows
    few, gappy = Scatter(rows.take(complete)).as_rows().to(rows.x.device), rows.take(~complete)
    return Rows(torch.cat([few.x, gappy.x]), torch.cat([few.weights, gappy.weights]))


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
        _, step, indefinite = scipy.linalg.lapack.dposv(curvature, -slope)
        if indefinite or np.abs(step).max() > 3:
            bends, ways = np.linalg.eigh(curvature)
            along = slope @ ways
            step = ways @ (-along / (np.abs(bends) + np.abs(along) / 2 + 1e-12))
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
