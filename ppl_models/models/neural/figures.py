"""Looking at what an autoencoder has learned."""

import itertools
import math
from typing import Any

import numpy as np
import scipy.special
import torch
from torch import Tensor

from ppl_models.components.base import require
from ppl_models.components.layers import image_layout
from ppl_models.estimator import checks
from ppl_models.models.neural import codes
from ppl_models.models.neural.base import HeadedEstimator


class Pictured(HeadedEstimator):
    """Rows are drawn as images if they came as images, or have a square number of columns. Figures are returned."""

    @property
    def _net(self) -> Any:
        return self._neural.bound(self.params_)

    def _codes(self, x: Tensor) -> Tensor:
        net, found, gappy = self._net, torch.empty(len(x), self._net.n_latent, dtype=torch.float64), x.isnan().any(1)
        for rows in (~gappy).nonzero()[:, 0].split(codes.block_size(net)) if not gappy.all() else ():
            found[rows] = net.encode(net.heads.read(x[rows].to(self._device), net.dtype))[0].to(found)
        if gappy.any():
            rows, k = x[gappy].to(self._device), self._neural.n_samples
            found[gappy] = codes.by_block(net, rows, k, lambda ways: ways.average(lambda z: z)).to(found)
        return found

    def _expected(self, z: Tensor, modes: bool) -> Tensor:
        net = self._net
        if not len(z):
            return z.new_empty(0, len(self.schema_.columns))
        parts = z.to(self._device).split(codes.block_size(net))
        return torch.cat([net.heads.point(net.heads.profile(net.decode(part)), modes).cpu() for part in parts])

    def _sheet(self, lines: Any, labels: list[str]) -> Any:
        """Lines of rows, as a sheet of images."""
        from ppl_models.plots.images import plot_sheet

        side = math.isqrt(width := len(self.schema_.columns))
        require(bool(self.schema_.row_shape) or side**2 == width, "These rows are not images. Use plot or plot_latent.")
        shape = self.schema_.row_shape or (side, side)
        channels, height, across, channels_last = image_layout(shape)
        images = torch.stack(list(lines)).numpy()
        if channels_last:
            return plot_sheet(images.reshape(*images.shape[:2], *shape), labels)
        return plot_sheet(np.moveaxis(images.reshape(*images.shape[:2], channels, height, across), 2, -1), labels)

    def _first(self, X: Any, n: int, least: int = 1) -> Tensor:
        x = self._read(X)[2][: checks.whole_number(n, "n")]
        require(len(x) >= least, f"This figure needs at least {least} rows.")
        return x

    def plot_reconstructions(self, X: Any, n: int = 10) -> Any:
        """The first ``n`` rows, above what the decoder expects from their codes. Gaps are tinted."""
        x = self._first(X, n)
        return self._sheet([x, self._expected(self._codes(x), False)], ["row", "decoded"])

    def plot_samples(self, n: int = 10, random_state: Any = None) -> Any:
        """What the decoder expects from ``n`` codes drawn from the prior, above a row drawn from each."""
        blank = torch.full((1, len(self._columns)), math.nan, dtype=torch.float64, device=self._device)
        z, rows = self._neural.checks(self.params_, blank, checks.whole_number(n, "n"), self._generator(random_state))[
            "prior"
        ]
        return self._sheet([self._expected(z[:, 0], False), rows[:, 0].cpu()], ["expected", "drawn"])

    def plot_interpolation(self, X: Any, steps: int = 10, n: int = 4) -> Any:
        """For each of the first ``n`` pairs of neighbouring rows, the straight line between their codes."""
        z = self._codes(self._first(X, checks.whole_number(n, "n") + 1, 2))
        shares = torch.linspace(0, 1, checks.whole_number(steps, "steps", 2), dtype=z.dtype)[:, None]
        return self._sheet([self._expected(a.lerp(b, shares), False) for a, b in itertools.pairwise(z)], [])

    def _plane(self, dimensions: Any) -> list[int]:
        """By default, the two dimensions with the largest KL."""
        self._check_fitted()
        kl = self._attributes["units"]["kl"]
        shown = sorted(np.argsort(kl)[-2:].tolist()) if dimensions is None else list(dimensions)
        require(
            len(set(shown) & set(range(len(kl)))) == len(shown) == 2,
            f"This figure needs two of the {len(kl)} dimensions.",
        )
        return shown

    def plot_manifold(self, side: int = 15, dimensions: Any = None) -> Any:
        """The decoder over a grid of the prior's quantiles in two ``dimensions``, with the others at their means."""
        (across, up), side, prior = (
            self._plane(dimensions),
            checks.whole_number(side, "side"),
            self._net.generator.prior(),
        )
        quantiles = torch.from_numpy(scipy.special.ndtri((np.arange(side) + 0.5) / side))
        white = torch.zeros(side, side, self._net.n_latent, dtype=torch.float64)
        white[..., across], white[..., up] = quantiles, quantiles.flip(0)[:, None]
        figure = self._sheet(
            [self._expected(line, False) for line in prior.mean.cpu() + prior.stddev.cpu() * white], []
        )
        figure.axes[0].set(xlabel=f"z{across}", ylabel=f"z{up}")
        return figure

    def plot_latent(self, X: Any, hue: Any = None, dimensions: Any = None) -> Any:
        """The rows' codes in two ``dimensions``. ``hue`` labels the rows, or names the column of ``X`` that does."""
        from ppl_models.plots.factors import hue_of, plot_codes

        shown, x = self._plane(dimensions), self._read(X)[2]
        return plot_codes(self._codes(x)[:, shown].numpy(), hue_of(X, hue, len(x)), [f"z{k}" for k in shown])
