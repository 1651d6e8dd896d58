"""Between a table's possible values and unbounded, roughly normal ones.

A latent value z gives the cell ``grid.snap(origin + reach * sinh(centre + spread * z))``. With a short reach that is
an exponential, and with a long one a straight line. So a cell stands for an interval of z, and a bound for a half line.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri
from torch import Tensor

from ppl_models.kernels.grid import Grid

_QUANTILES = 200
_STRAIGHT = 1e4  # a reach, in standard deviations
_FAR = 8.0  # standard deviations
_LOG_OUTSIDE = math.log(1e-6)  # the probability that is kept for values past a bound


class Bend(NamedTuple):
    """Past the data, from ``bottom`` down and from ``top`` up, it goes on straight, so that no tail explodes."""

    origin: Tensor
    reach: Tensor
    centre: Tensor
    spread: Tensor
    bottom: Tensor
    top: Tensor

    def _curved(self, z: Tensor) -> Tensor:
        return self.origin + self.reach * (self.centre + self.spread * z).sinh()

    def _stretch(self, x: Tensor) -> Tensor:
        return (x - self.origin).hypot(self.reach) * self.spread

    def to_latent(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Also the slope of ``from_latent`` there."""
        inside = x.clamp(self._curved(self.bottom), self._curved(self.top))
        z, stretch = (((inside - self.origin) / self.reach).asinh() - self.centre) / self.spread, self._stretch(inside)
        return z + (x - inside) / stretch, stretch

    def from_latent(self, z: Tensor) -> Tensor:
        x = self._curved(inside := z.clamp(self.bottom, self.top))
        return x + (z - inside) * self._stretch(x)


def column_bend(values: np.ndarray, low_edge: float, straight: bool) -> list[float]:
    """The fields of ``Bend``. Its ends are rounded, so that they do not give away the extreme values."""
    origin, reach, centre, spread = _shape(values, low_edge, straight)
    least, most = (np.arcsinh((np.array([values.min(), values.max()]) - origin) / reach) - centre) / spread
    return [origin, reach, centre, spread, math.floor(2 * least) / 2, math.ceil(2 * most) / 2]


def _shape(values: np.ndarray, low_edge: float, straight: bool) -> list[float]:
    """The curve under which the quantiles of ``values`` lie nearest to those of a standard normal.

    Quantiles are taken between distinct values, so a heap at a bound counts by its share alone.
    """
    distinct, counts = np.unique(values, return_counts=True)
    middle, sd = float(np.median(values)), float(values.std()) or 1.0
    if len(distinct) == 1:
        return [low_edge if math.isfinite(low_edge) else middle, _STRAIGHT, _FAR / _STRAIGHT, 1 / _STRAIGHT]
    shares = counts.cumsum()[:-1] / len(values)
    picks = np.searchsorted(shares, (np.arange(_QUANTILES) + 0.5) / _QUANTILES).clip(max=len(shares) - 1)
    edges, normal = ((distinct[:-1] + distinct[1:]) / 2)[picks], ndtri(shares[picks])
    if np.ptp(edges) == 0:
        return [edges[0], _STRAIGHT * sd, -normal[0] / _STRAIGHT, 1 / _STRAIGHT]
    shapes = [(middle, _STRAIGHT * sd)]
    if not straight and len(distinct) > 5:
        origins = [middle, distinct[0], distinct[-1], *[0.0] * bool(distinct[0] > 0)]
        shapes += [(origin, sd * reach) for origin in origins for reach in 2.0 ** np.arange(-5, 3)]
    origin, reach = np.array(shapes).T
    bent = np.arcsinh((edges - origin[:, None]) / reach[:, None])
    misfit = 1 - np.corrcoef(normal, bent)[0, 1:] ** 2
    # A bend has to earn its place, since it also bends the straight relations between columns.
    best = int(np.argmin(misfit + (2 / len(values) + 0.005 + 0.3 * misfit[0]) * (np.arange(len(shapes)) > 0)))
    spread = bent[best].std() / normal.std()
    return [origin[best], reach[best], bent[best].mean() - spread * normal.mean(), spread]


def _tail(edge: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    """A point of a standard normal's tail below ``edge``, and minus its log density there."""
    near = edge.clamp(-_FAR, _FAR)
    point = torch.special.ndtri(u * torch.special.ndtr(near))
    return edge + point - near, torch.special.log_ndtr(near) + (point.square() + math.log(2 * math.pi)) / 2


def spread_out(x: Tensor, u: Tensor, grid: Grid, bend: Bend) -> tuple[Tensor, Tensor]:
    """Latent values that give ``x``, placed within their intervals by the uniform ``u``, which broadcasts against it.

    Also a log weight for each cell. The latent density times a row's weights has the row's density as its mean.
    """
    inside = x.clamp(grid.low, grid.high)
    point = inside + grid.cell * (u - 0.5)
    z, stretch = bend.to_latent(point)
    log_weights = -stretch.log()
    for side, bound, edge in ((1, grid.low, grid.low_edge), (-1, grid.high, grid.high_edge)):
        if (on_bound := side * inside < side * edge).any():
            latent, log_weight = _tail(side * bend.to_latent(edge)[0], u if side > 0 else 1 - u)
            z = (side * latent).where(on_bound, z)
            log_weights = (log_weight - (2 * (edge - bound).abs()).log()).where(on_bound, log_weights)
    return z, log_weights.masked_fill(x.isnan(), 0.0)


def log_outside(x: Tensor, grid: Grid, bend: Bend) -> Tensor:
    """What each row loses for cells past a bound, which otherwise count as on it. It falls with the distance."""
    excess = (x - x.clamp(grid.low, grid.high)).abs().nan_to_num()
    unit = (bend.reach * bend.spread.sinh()).maximum(grid.cell)
    return (_LOG_OUTSIDE - 2 * (excess / unit).log1p()).where(excess > 1e-6 * unit, 0.0).sum(-1)
