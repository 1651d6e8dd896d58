"""Pyro's No-U-Turn sampler, one chain after another in this process.

It moves in coordinates whitened by a first guess at the posterior, which shortens both the warm-up and the trees.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from pyro.infer import NUTS
from torch import Tensor

from ppl_models.inference.family import Draws
from ppl_models.inference.runtime import progress_bar
from ppl_models.inference.space import Target
from ppl_models.kernels.rows import Rows

_DISPERSION = 2.0


class _Potential(torch.autograd.Function):
    """Hands Pyro a gradient that was added up piecewise."""

    @staticmethod
    def forward(ctx: Any, vector: Tensor, target: Target, rows: Rows) -> Tensor:
        try:
            value, (slope,) = target.value_and_slopes(vector, rows)
        except torch.linalg.LinAlgError:  # far out in the tails; the sampler counts it as a divergence
            value, slope = -np.inf, torch.zeros_like(vector)
        ctx.slope = slope
        return vector.new_tensor(-value if value == value else np.inf)

    @staticmethod
    def backward(ctx: Any, *outer: Tensor) -> tuple:
        return -outer[0] * ctx.slope, None, None


def _place(white: Tensor, centre: Tensor, spread: Tensor) -> Tensor:
    return centre + (white * spread if spread.dim() == 1 else white @ spread.T)


def _chain(
    target: Target, rows: Rows, centre: Tensor, spread: Tensor, lengths: tuple[int, int], accept: float, bar: Any
) -> tuple:
    (warmup, draws), gradients = lengths, 0

    def potential(point: dict[str, Tensor]) -> Tensor:
        nonlocal gradients
        gradients += 1
        return _Potential.apply(_place(point["white"], centre, spread), target, rows)

    for shrink in 0.5 ** np.arange(30):
        point = {"white": _DISPERSION * shrink * torch.randn_like(centre)}
        if potential(point).isfinite():
            break
    else:
        raise ValueError("The log density is not finite near the fitted parameters. Check the model's supports.")
    kernel = NUTS(potential_fn=potential, target_accept_prob=accept, step_size=0.5)
    kernel.initial_params = point
    kernel.setup(warmup)
    kept: list[Tensor] = []
    stats: dict[str, list] = defaultdict(list)
    for step in range(warmup + draws):
        gradients, divergences = 0, len(kernel.diagnostics()["divergences"]) if step > warmup else 0
        point = kernel.sample(point)
        if step >= warmup:
            kept.append(point["white"].detach())
            stats["diverging"].append(len(kernel.diagnostics()["divergences"]) > divergences)
            stats["lp"].append(-float(kernel._potential_energy_last))
            stats["n_steps"].append(gradients)
            stats["step_size"].append(float(kernel.step_size))
        bar.update()
    return _place(torch.stack(kept), centre, spread), stats


def nuts(
    target: Target, rows: Rows, guesses: Sequence[tuple[Tensor, Tensor]], draws: int, accept: float, progress: bool
) -> Draws:
    """One chain for each guessed centre and spread, as values of the sites. Call it within ``isolated``."""
    warmup = int(np.clip(draws // 2, 150, 1000))
    with progress_bar("NUTS", len(guesses) * (warmup + draws), progress) as bar, torch.enable_grad():
        vectors, stats = zip(*(_chain(target, rows, *guess, (warmup, draws), accept, bar) for guess in guesses))
    table = {name: torch.from_numpy(np.array([chain[name] for chain in stats])) for name in stats[0]}
    return Draws(target.space.constrain(torch.stack(vectors))[0], table, {"target_accept": accept})
