"""``model_`` and ``guide_`` for a user's model: their own callables, fitted, for use with stock Pyro."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import pyro
import pyro.distributions as dist
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.guides import NormalGuide, PointGuide, new_prefix
from ppl_models.inference.space import FreeSpace
from ppl_models.models.user.family import UserStory
from ppl_models.models.user.fitting import target_of
from ppl_models.models.user.handlers import Fix, Gaps, InDouble
from ppl_models.models.user.structure import Structure


def _matrix(structure: Structure, x: Tensor | None, y: Tensor | None, n: int | None, device: torch.device) -> Tensor:
    if x is None and n is None:
        raise TypeError("Pass the data tensor, model.to_tensor(X), or n= rows to simulate.")
    given = [value.reshape(len(value), -1).double() for value in (x, y) if value is not None]
    return structure.widen(torch.cat(given, 1) if given else torch.empty(n or 0, 0, dtype=torch.float64, device=device))


def _emitter(structure: Structure, nodes: dict[str, dict]) -> Callable:
    """Makes a guide's site inside the plates that the model has it in."""

    def emit(name: str, value: Tensor, log_density: Tensor) -> Tensor:
        value, event_dim = structure.as_sampled(name, value), structure.sites[name].event_dim
        with ExitStack() as plates:
            for frame in reversed(nodes[name]["cond_indep_stack"]):
                if frame.vectorized:  # a plate is a site too, and a second site of that name would be refused
                    plates.enter_context(
                        pyro.poutine.indep_messenger.IndepMessenger(
                            frame.name, value.shape[frame.dim - event_dim], frame.dim
                        )
                    )
            share = log_density.to(value.dtype) / value.shape[: value.dim() - event_dim].numel()
            return pyro.sample(name, dist.Delta(value, share.expand(value.shape[: value.dim() - event_dim]), event_dim))

    return emit


def hand_out(story: UserStory, fitted: Params) -> dict[str, Any]:
    structure, (twin, lend) = story.structure, story.code.hand_out()

    def model(x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Any:
        rows = _matrix(structure, x, y, n, story.device)
        # What was not passed is drawn; NaN within what was passed is summed out.
        drawn: Params | None = {} if x is None or (y is None and structure.row_shapes[1:]) else None
        story.check_gaps(rows, forwards=drawn is not None)
        with Gaps(structure, rows, drawn), Fix(structure, {}):
            return lend(twin.functions[0])(*structure.arguments(rows))

    def their_guide(x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Any:
        with (
            pyro.poutine.block(hide=structure.named("local", "discrete") if x is None else [], hide_all=False),
            Fix(structure, {}),
        ):
            return lend(twin.functions[1])(*structure.arguments(_matrix(structure, x, y, n, story.device)))

    with story.running():
        nodes = story.runner.sites(story.example(), {})
        space = (
            target_of(story, story.example()[:1].expand(structure.n_rows, -1)).space if story.approximation else None
        )
    emit = _emitter(structure, nodes)
    if story.guide is not None:
        guide: Any = their_guide
    elif space is None:
        guide = PointGuide(FreeSpace({name: nodes[name]["fn"].support for name in fitted}, fitted), new_prefix(), emit)
    else:
        whole = NormalGuide(space, story.approximation["centre"], story.approximation["spread"], emit)

        def guide(x: Tensor | None = None, y: Tensor | None = None, n: int | None = None) -> Any:
            with pyro.poutine.block(hide=structure.named("local") if x is None else [], hide_all=False):
                return whole()

    handed = {"model": model, "guide": guide}
    return {name: InDouble()(function) for name, function in handed.items()} if story.runner.enumerates else handed
