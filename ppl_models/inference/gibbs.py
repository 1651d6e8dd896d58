"""Conjugate Gibbs sampling, with the chains as one batch."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.family import ConjugateFamily, Draws, count, select, stack
from ppl_models.inference.runtime import progress_bar
from ppl_models.kernels.rows import Rows

_WARMUP = 100  # sweeps; a chain that needs thinning gets more
_MOST_THINNING = 20
_STICKY, _BATCH = 5, 50
_MOST_HELD = 0.85  # share of sweeps
_DISPERSION = 2  # the starts' spread, in posterior standard deviations


class GibbsUnsuited(ValueError):
    """Gibbs sampling cannot serve these data, though NUTS can."""


def _sweep(family: ConjugateFamily, params: Params, rows: Rows, rng: np.random.Generator) -> tuple:
    """The next parameters, the log-likelihood of those that went in, and which values could not move."""
    sums = family.expect(params, rows, rng)
    after = family.draw(params, sums, rng)
    return after, sums["log_likelihood"], after.pop("held", 0.0)


def _series(draws: Params) -> Tensor:
    """Some of the parameters' entries, shape (chains, draws, entries)."""
    series = torch.cat([value.flatten(2) for value in draws.values()], 2)
    return series[..., :: 1 + series.shape[2] // 2000].nan_to_num(neginf=0.0)


def _is_sticky(draws: Params) -> bool:
    """Whether, within the chains, some parameter has under one effective draw in ``_STICKY``, by batch means."""
    series = _series(draws)
    if series.shape[:2].numel() < 2000 or series.shape[1] < 10 * _BATCH:  # too few to tell
        return False
    means = series.unfold(1, _BATCH, _BATCH // 2).mean(-1)
    return bool((_BATCH * means.var(1).mean(0) > _STICKY * series.var(1).mean(0) + 1e-300).any())


def _thinning(family: ConjugateFamily, recent: list[Params], rows: Rows) -> int:
    """Sweeps for each kept draw, so that even the slowest parameter gets about one effective draw in three."""
    trail = stack(recent, 1)
    chains = [family.align(select(trail, chain), select(trail, (chain, -1)), rows) for chain in range(count(trail))]
    series = _series(stack(chains))
    spread = series.var(1).mean(0)
    moves = series.diff(dim=1).square().mean((0, 1))
    if not (varies := spread > 0).any():
        return 1
    correlation_time = float((4 * spread[varies] / moves[varies] - 1).max())
    return int(np.clip(math.ceil(correlation_time / 3), 1, _MOST_THINNING))


def gibbs(
    family: ConjugateFamily,
    modes: Params,
    rows: Rows,
    draws: int,
    progress: bool,
    align: Callable[[Params], Params],
    rng: np.random.Generator,
) -> Draws:
    """One chain from around each of ``modes``. If the chains prove sticky, they run as long again and keep half."""
    if (rows.weights % 1 != 0).any():
        raise GibbsUnsuited("Gibbs sampling needs whole-number weights. Use method='nuts'.")
    params = family.draw(modes, family.expect(modes, rows._replace(weights=rows.weights / _DISPERSION**2)), rng)
    params.pop("held", None)
    recent, held = [], torch.zeros((), device=rows.x.device)
    with progress_bar("Gibbs", _WARMUP + draws, progress) as bar, torch.inference_mode():
        for sweep in range(_WARMUP):
            params, _, stuck = _sweep(family, params, rows, rng)
            held = held + stuck
            recent += [params] * (sweep >= _WARMUP // 4)
            bar.update()
        if held.mean(0).max() > _MOST_HELD * _WARMUP:
            raise GibbsUnsuited(
                "A variance presses against the floor that keeps components from collapsing onto tied values, where "
                "Gibbs sampling cannot move it. Use method='nuts', or type the tied column as categorical."
            )
        thin = _thinning(family, recent, rows)
        kept: list[Params] = []
        likelihoods: list[Tensor] = []
        for _ in range(_WARMUP * (thin - 1)):
            params = _sweep(family, params, rows, rng)[0]
        while True:
            while len(kept) < draws:
                for _ in range(thin):
                    current = params
                    params, log_likelihood, _ = _sweep(family, current, rows, rng)
                kept.append(current)
                likelihoods.append(log_likelihood)
                bar.update()
            sampled = align(stack(kept, 1))
            if 2 * thin > _MOST_THINNING or not _is_sticky(sampled):
                break
            thin, kept, likelihoods, bar.total = 2 * thin, kept[1::2], likelihoods[1::2], bar.total + draws // 2
    sampled = {name: value.clone() for name, value in sampled.items()}  # out of inference mode
    return Draws(sampled, {"lp": torch.stack(likelihoods, 1) + family.log_prior(sampled)}, {"thinning": thin})
