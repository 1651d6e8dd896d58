"""Posterior draws for a user's model. Its ``pyro.param`` values stay as they were fitted."""

import itertools

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.approximate import fit_normal, normal_draws, weighed
from ppl_models.inference.em import RIVAL_NATS
from ppl_models.inference.family import Draws, count, select, stack
from ppl_models.inference.nuts import nuts
from ppl_models.inference.sampling import SVI_BATCH, Request
from ppl_models.inference.space import Target
from ppl_models.inference.svi import guide_draws
from ppl_models.inference.trainer import batch_size
from ppl_models.kernels.alignment import best_orders, probe_rows, reorder
from ppl_models.kernels.rows import Rows
from ppl_models.models.user.family import UserStory, site_state
from ppl_models.models.user.fitting import first_guess, prior_sites, target_of

_MOST_TRIES = 256
_MOST_DERIVED = 2**24


def _state_axes(target: Target, sites: Params, rows: Rows, n_states: int) -> dict[str, int] | None:
    """Which axis of which sites runs over the states: the choice under which a renumbering changes nothing."""

    def log_joint(values: Params) -> float:
        return sum(map(float, target.terms(values, rows)))

    options = [[*(axis for axis, size in enumerate(value.shape) if size == n_states), None] for value in sites.values()]
    level = log_joint(sites)
    for choice in itertools.islice(itertools.product(*options), _MOST_TRIES):
        axes = {name: axis for name, axis in zip(sites, choice) if axis is not None}
        rolled = sites | {name: sites[name].roll(1, axis) for name, axis in axes.items()}
        if axes and abs(log_joint(rolled) - level) < 1e-5 * (1 + abs(level)):
            return axes
    return None


def _align(story: UserStory, target: Target, draws: Params, pivot: Params, rows: Rows) -> Params:
    """Undo label switching, for each discrete site whose states the model treats alike."""
    index = torch.arange(rows.n) if story.has_locals else torch.from_numpy(np.random.default_rng(0).permutation(rows.n))
    for name in story.structure.named("discrete"):

        def shares(values: Params, n: int, name: str = name) -> Tensor:
            own = {site: value[:n] if site in story.runner.per_row else value for site, value in values.items()}
            found = story.runner.terms(rows.x[index[:n]], own, {name: site_state}).features[name]
            return found.reshape(-1, found.shape[-1])

        n_states = shares(pivot, 1).shape[-1]
        if axes := _state_axes(target, select(draws, 0), rows, n_states):
            n = min(rows.n, probe_rows(n_states))
            reference = shares(pivot, n)
            orders = best_orders(torch.stack([shares(select(draws, i), n).T @ reference for i in range(count(draws))]))
            draws = draws | {site: reorder(draws[site], orders, axis + 1) for site, axis in axes.items()}
    return draws


def _derived(story: UserStory, draws: Params, x: Tensor) -> Params:
    """The ``pyro.deterministic`` sites, other than those that would take much memory."""

    def run(i: int) -> dict[str, dict]:
        return story.runner.sites(*next(story.runner.blocks(x, select(draws, i)))[1:])

    def is_kept(name: str, value: Tensor) -> bool:
        one_block = len(x) == story.structure.block if story.structure.block else len(x) <= story.runner.most_rows
        constant = list(value.shape) == story.structure.derived[name].shape and len(x) > story.runner.most_rows
        return (one_block or constant) and value.numel() * count(draws) <= _MOST_DERIVED

    first = run(0)
    names = [name for name in story.structure.derived if is_kept(name, first[name]["value"])]
    runs = map(run, range(count(draws)))
    return stack([{name: nodes[name]["value"] for name in names} for nodes in runs]) if names else {}


def _from_their_guide(story: UserStory, target: Target, rows: Rows, n: int) -> Draws:
    structure, arguments = story.structure, story.structure.arguments(rows.x)
    if structure.block not in (0, rows.n) and story.has_locals:
        raise ValueError("The guide subsamples the rows, so it cannot draw all their sites at once. Use method='nuts'.")
    sites, log_guide = guide_draws(lambda: story.guide(*arguments), list(target.space.free), n)
    for name in structure.named("local"):
        sites[name] = sites[name].movedim(structure.sites[name].plates[structure.plate], 1)
    return weighed(target, sites, log_guide, rows)


def sample_story(story: UserStory, fitted: Params, rows: Rows, request: Request, rng: np.random.Generator) -> Draws:
    with story.running(rng):
        target, n = target_of(story, rows.x), request.chains * request.draws
        start = target.space.release(prior_sites(story, rows.x) | fitted).to(rows.x.device)
        if request.method == "svi" and story.guide is not None:
            found = _from_their_guide(story, target, rows, n)
        elif request.method == "svi":
            _, centre, spread = first_guess(story, target, start, rows, rng)
            size = rows.n if story.has_locals else batch_size(rows, SVI_BATCH)
            centre, spread, *_ = fit_normal(
                target, centre, spread, rows, size, request.refinement._replace(max_iter=1500), rng
            )
            found = normal_draws(target, centre, spread, rows, n)
        else:
            # Each chain looks for a mode of its own, and keeps it if it rivals the best.
            guesses = [
                first_guess(story, target, None if chain else start, rows, rng) for chain in range(request.chains)
            ]
            best = max(guesses, key=lambda guess: guess[0])
            kept = [(guess if guess[0] > best[0] - RIVAL_NATS else best)[1:] for guess in guesses]
            found = nuts(target, rows, kept, request.draws, request.target_accept, request.progress)
            found.attrs["inference_method"] = "nuts"
        shape, flat = (
            next(iter(found.params.values())).shape[:2],
            {name: value.flatten(0, 1) for name, value in found.params.items()},
        )
        flat = _align(story, target, flat, select(flat, 0) | fitted, rows)
        return found._replace(
            params={name: value.unflatten(0, shape) for name, value in (flat | _derived(story, flat, rows.x)).items()}
        )
