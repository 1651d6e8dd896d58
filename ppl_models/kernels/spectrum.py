"""The covariance of a table and its leading eigenvectors, in memory that suits its shape."""

import math
from typing import NamedTuple

import numpy as np
import torch

from ppl_models.kernels import gaussian
from ppl_models.kernels.chunks import chunks, split, sum_chunks
from ppl_models.kernels.compiled.diagonal import column_moments
from ppl_models.kernels.rows import LARGE, Rows
from ppl_models.kernels.spread import Spread

_MOST_EXACT = 300  # the side of a matrix beyond which a few leading eigenvectors are found by iteration
_MOST_COVARIED = 256  # columns
_BLOCK, _MOST_SUMMARISED = 2**19, 2**22  # cells
_POWERS, _OVERSAMPLING = 12, 6


class Spectrum(NamedTuple):
    values: np.ndarray  # falling
    axes: np.ndarray  # (D, Q), orthonormal
    exact: bool


def _leading(matrix: np.ndarray, q: int) -> tuple[np.ndarray, np.ndarray]:
    values, vectors = np.linalg.eigh(matrix)
    return np.maximum(values[: -q - 1 : -1], 0), vectors[:, : -q - 1 : -1]


def orthonormal(rows: np.ndarray) -> np.ndarray:
    """Gram-Schmidt on ``rows``. Rows that are far from dependent take the faster way, by Cholesky."""
    products = rows @ rows.T
    scales = 1 / np.sqrt(products.diagonal() + 1e-300)
    products *= scales * scales[:, None]
    if np.linalg.eigvalsh(products)[0] < 1e-3:
        return np.linalg.qr(rows.T)[0].T
    return np.linalg.inv(np.linalg.cholesky(products)) * scales @ rows


class Scatter:
    """The weighted moments of rows, with gaps at the column's mean. Only a narrow table keeps its ``covariance``."""

    covariance: np.ndarray | None = None

    def __init__(self, rows: Rows) -> None:
        x, weights = np.ascontiguousarray(rows.x.numpy(force=True)), rows.weights.numpy(force=True)
        self.total = rows.total
        self.shares = np.broadcast_to(1 / self.total, len(x)) if rows.is_unweighted else weights / self.total
        self.cells, self.complete = self.total * x.shape[1], False
        if not np.isnan(x[:16].sum()):
            self.mean = self._measure(x)
            self.complete = not np.isnan(self.variances.sum())
        if not self.complete:
            if rows.n > LARGE:  # with gaps these moments only give a prior and a start
                x, weights = (part.numpy(force=True) for part in rows.pilot()[:2])
                self.shares = weights / self.total
            seen, origin = ~np.isnan(x), np.nan_to_num(np.fmax.reduce(x))
            counts, filled = np.maximum(np.einsum("n,nd->d", weights, seen), 1e-300), np.where(seen, x - origin, 0.0)
            shift = np.einsum("n,nd->d", weights, filled) / counts
            filled -= shift
            filled *= seen
            filled *= np.sqrt(self.total / counts)  # so that the variances are those of the observed cells
            self._measure(filled)
            self.mean, self.cells = origin + shift, float(counts.sum())
        # Never zero: a constant column borrows the smallest of the others.
        self.sd = sd = np.sqrt(self.variances)
        if not sd.all():
            self.sd = np.where(sd > 0, sd, sd[sd > 0].min() if sd.any() else np.abs(self.mean).max() or 1)

    def _measure(self, x: np.ndarray) -> np.ndarray:
        """Return the mean. The sums are taken about a row, so that a constant column has exactly no variance."""
        (n, d), origin = x.shape, x[:1].copy()
        is_narrow = d <= min(n, _MOST_COVARIED)

        def sums(part: slice) -> dict:
            if is_narrow:
                return dict(enumerate(gaussian.complete_moments(x[part], self.shares[None, part].copy(), origin)))
            return dict(enumerate(column_moments(x[part], self.shares[part].copy(), origin[0])))

        shift, second = map(np.asarray, sum_chunks(sums, chunks(n, d, d * d / 2 if is_narrow else 4 * d)).values())
        if is_narrow:
            self.covariance = second = second - shift[:, None] * shift
        self.variances = np.maximum(second.diagonal() if is_narrow else second - shift**2, 0)
        self._x, self._centre = x, origin[0] + shift
        return self._centre

    def times(self, rows: np.ndarray) -> np.ndarray:
        """``rows @ covariance``."""
        if self.covariance is not None:
            return rows @ self.covariance
        return self._combine((rows @ self._x.T - (rows @ self._centre)[:, None]) * self.shares)

    def _combine(self, weights: np.ndarray) -> np.ndarray:
        """Weighted sums of the centred rows."""
        out = weights @ self._x
        out -= weights.sum(1, keepdims=True) * self._centre
        return out

    def _gram(self, inverse: np.ndarray | None, of_rows: bool) -> np.ndarray:
        """The products of the centred, weighted and scaled columns, or rows, added up block by block."""
        (n, d), total, roots = self._x.shape, 0.0, np.sqrt(self.shares)
        for part in split(d if of_rows else n, n * d // _BLOCK):
            rows, columns = (slice(None), part) if of_rows else (part, slice(None))
            block = self._x[rows, columns] - self._centre[columns]
            if inverse is not None:
                block *= inverse[columns]
            if not of_rows:
                block *= roots[rows, None]
            total += block @ block.T if of_rows else block.T @ block
        return np.asarray(total * roots * roots[:, None] if of_rows else total)

    def leading(self, q: int, units: np.ndarray | None = None, rough: bool = False) -> Spectrum:
        """The ``q`` leading eigenvalues and eigenvectors of the covariance, with the columns measured in ``units``."""
        (n, d), inverse = self._x.shape, None if units is None else 1 / units
        if self.covariance is not None:
            scaled = self.covariance if inverse is None else self.covariance * inverse * inverse[:, None]
            return Spectrum(*_leading(scaled, q), True)
        if min(n, d) > max(0 if rough else _MOST_EXACT, 4 * (q + _OVERSAMPLING)):
            return self._iterate(q, 1.0 if inverse is None else inverse, 3 if rough else _POWERS)
        values, vectors = _leading(self._gram(inverse, of_rows=n < d), q)
        if n >= d:
            return Spectrum(values, vectors, True)
        axes = self._combine(vectors.T * np.sqrt(self.shares))
        if (spare := q - len(values)) > 0:
            values, axes = np.pad(values, (0, spare)), np.pad(axes, ((0, spare), (0, 0)))
        return Spectrum(values, orthonormal(axes if inverse is None else axes * inverse).T, True)

    def power_step(self, rows: np.ndarray, inverse: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The best eigenvalues and eigenvectors within the span of ``rows``, and those vectors' images."""
        basis = orthonormal(rows)
        image = self.times(basis * inverse)
        image *= inverse
        values, turn = _leading(basis @ image.T, len(rows))
        return values, turn.T @ basis, turn.T @ image

    def _iterate(self, q: int, inverse: np.ndarray | float, powers: int) -> Spectrum:
        image = self.sketch(q + _OVERSAMPLING) * inverse
        for _ in range(powers):
            values, axes, image = self.power_step(image, inverse)
            errors = np.linalg.norm(image[:q] - values[:q, None] * axes[:q], axis=1)
            if exact := bool((errors <= 1e-6 * values[:q] + 1e-14 * values[0]).all()):
                break
        return Spectrum(values[:q], orthonormal(image[:q]).T, exact)

    def sketch(self, size: int) -> np.ndarray:
        """Random sums of the centred rows, which lean towards the leading axes."""
        return self._combine(np.random.default_rng(0).standard_normal((size, len(self.shares))) * np.sqrt(self.shares))

    def as_rows(self) -> Rows:
        """Two rows for each column, with the same total weight, mean and covariance."""
        values, axes, _ = self.leading(len(self.mean), self.sd)
        steps = (axes * np.sqrt(len(values) * values)).T * self.sd * (self.variances > 0)
        x = torch.from_numpy(self.mean + np.concatenate([steps, -steps]))
        return Rows(x, x.new_full((len(x),), self.total / len(x)))


def summarised(rows: Rows) -> Rows | None:
    """Many rows, ``condensed`` a block at a time. None if too many have gaps, or if the table is too wide."""

    def shrink(part: Rows) -> Rows | tuple:
        few = _without_complete_rows(part)
        return few if few.x.numel() <= _MOST_SUMMARISED else ()

    if (
        rows.x.shape[1] > _MOST_COVARIED
        or rows.pilot().x.sum(1).isnan().double().mean() * math.prod(rows.x.shape) > _MOST_SUMMARISED
    ):
        return None
    return rows.fold(shrink, lambda a, b: a and b and shrink(a.joined(b))) or None


def _without_complete_rows(rows: Rows, least: float = 0) -> Rows:
    complete = ~rows.x.sum(1).isnan()
    if complete.sum() <= max(4 * rows.x.shape[1], least):
        return rows
    few = Scatter(rows if complete.all() else rows.take(complete)).as_rows().to(rows.x.device)
    return few.joined(rows.take(~complete))


def condensed(rows: Rows, scatter: Scatter) -> Rows:
    """Fewer rows that have the same likelihood under every Gaussian: the complete ones give way to their moments."""
    if isinstance(rows.x, Spread) or (rows.n > LARGE and not scatter.complete):  # ``summarised`` has been tried
        return rows
    if scatter.complete:
        return scatter.as_rows().to(rows.x.device) if rows.n > 4 * rows.x.shape[1] else rows
    return _without_complete_rows(rows, rows.n / 8)
