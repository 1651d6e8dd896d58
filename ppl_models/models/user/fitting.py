"""Fitting a user's model: to the mode of the exact marginal posterior, or by SVI with their guide or ours."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import pyro
import torch
from pyro.infer import Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoGuide
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.approximate import fit_normal
from ppl_models.inference.family import Fit, Settings, stack
from ppl_models.inference.guides import normal
from ppl_models.inference.lbfgs import minimise
from ppl_models.inference.runtime import progress_bar
from ppl_models.inference.seeding import seed_weights
from ppl_models.inference.space import FreeSpace, Target
from ppl_models.inference.svi import guide_draws
from ppl_models.inference.trainer import ScaleRows, batch_size, minibatches, train
from ppl_models.kernels.rows import Rows
from ppl_models.models.user.family import UserStory
from ppl_models.models.user.handlers import Fix, Gaps, InDouble, InOrder

_PRIOR_DRAWS = 30  # from which a start is picked
_NETWORK_RATE, _RATE = 0.003, 0.05
_GUIDE_DRAWS = 200
GUESS_ROWS = 4096


def prior_sites(story: UserStory, x: Tensor) -> Params:
    """One draw of the continuous sites."""
    nodes = story.runner.sites(next(story.runner.blocks(x, {}))[1], {})
    values = {name: nodes[name]["value"] for name in story.structure.named("global")}
    return values | (story.runner.prior_locals(x, values) if story.has_locals else {})


def target_of(story: UserStory, x: Tensor) -> Target:
    """The posterior over the global sites and, rows first, the continuous local ones. Call it within ``running``."""

    def terms(sites: Params, rows: Rows) -> Iterator[Tensor]:
        for part, found in story.runner.each_block(rows.x, sites):
            yield found.rows @ rows.weights[part] + found.prior * (part.start == 0)

    nodes, values = story.runner.sites(story.example(), {}), prior_sites(story, x)
    return Target(FreeSpace({name: nodes[name]["fn"].support for name in values}, values), terms)


def _height(target: Target, vector: Tensor, rows: Rows) -> float:
    try:
        return float(target.log_density(vector, rows).nan_to_num(-math.inf, -math.inf, -math.inf))
    except torch.linalg.LinAlgError:
        return -math.inf


def prior_vectors(story: UserStory, target: Target, x: Tensor) -> Tensor:
    return torch.stack([target.space.release(prior_sites(story, x)).to(x.device) for _ in range(_PRIOR_DRAWS)]).clamp(
        -1e30, 1e30
    )


def _rough_states(story: UserStory, rows: Rows, rng: np.random.Generator) -> Params:
    """The first discrete site with one value a row, set by clustering the rows. Other models get nothing."""
    structure = story.structure
    names = [name for name in structure.named("discrete") if math.prod(structure.sites[name].shape) == 1]
    if not names:
        return {}
    support = story.runner.sites(story.example(), {})[names[0]]["fn"].enumerate_support(expand=False).flatten()
    cells = rows.x[:, [j for site in structure.sites.values() for j in site.cells] or slice(None)]
    cells = cells - cells.nanmean(0)
    features, geometry = cells / cells.square().nanmean(0).sqrt().clamp(min=1e-300), int(rng.integers(3))
    states = seed_weights(features, rows, len(support), range(geometry, geometry + 1), rng)[0].argmax(0)
    return {names[0]: support[states].reshape(rows.n, *structure.sites[names[0]].shape)}


def pick_start(
    story: UserStory, target: Target, vectors: Tensor, rows: Rows, rng: np.random.Generator, leaves: tuple = ()
) -> Tensor:
    """The best of ``vectors``. In a mixture it is then fitted to a clustering, or one state would take every row."""
    start = max(vectors, key=lambda vector: _height(target, vector, rows))
    if not (states := _rough_states(story, rows, rng)):
        return start
    completed = target._replace(terms=lambda sites, rows: target.terms(sites | states, rows))
    return ascend(completed, start, rows, leaves, Settings(1, 40, 1e-3, rows.n, False), jacobian=True)[0]


def ascend(
    target: Target, start: Tensor, rows: Rows, leaves: tuple, settings: Settings, jacobian: bool
) -> tuple[Tensor, list[float], bool]:
    """L-BFGS over the vector and ``leaves``. Return the vector, the objective per row at each step, and convergence."""
    sizes, total = [len(start), *(leaf.numel() for leaf in leaves)], rows.total
    history: list[float] = []

    def load(point: np.ndarray) -> Tensor:
        vector, *values = torch.from_numpy(point.copy()).to(start.device).split(sizes)
        for leaf, value in zip(leaves, values):
            leaf.data.copy_(value.reshape(leaf.shape))
        return vector

    def objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        try:
            value, slopes = target.value_and_slopes(load(point), rows, leaves, jacobian)
            slope = torch.cat([one.flatten().double() for one in slopes]).cpu().numpy()
        except torch.linalg.LinAlgError:
            value, slope = math.nan, point
        if math.isfinite(value) and np.isfinite(slope).all():
            return -value / total, -slope / total
        # A finite wall lets the line search back away.
        return (-history[-1] + abs(history[-1]) + 1 if history else math.inf), np.zeros_like(point)

    point = torch.cat([start, *(leaf.detach().flatten().double() for leaf in leaves)]).cpu().numpy()
    history.append(-objective(point)[0])
    converged = not len(point) or not math.isfinite(history[0])
    with progress_bar("L-BFGS", None, settings.progress) as bar:
        while not converged and len(history) < settings.max_iter:  # starting afresh gets it past a stall
            before, steps = history[-1], settings.max_iter - len(history)
            point = minimise(objective, point, history, bar, maxiter=steps, ftol=settings.tol / 1000, gtol=0).x
            converged = history[-1] - before <= settings.tol and len(history) < settings.max_iter
    return load(point), history, converged


def first_guess(
    story: UserStory, target: Target, start: Tensor | None, rows: Rows, rng: np.random.Generator
) -> tuple[float, Tensor, Tensor]:
    """The better of two Gaussians, with its ELBO: one around the mode, and one from the prior.

    The second rescues hierarchical models, whose mode lies in the neck of a funnel.
    """
    rows = rows if story.has_locals else rows.sample(GUESS_ROWS, rng)
    vectors = prior_vectors(story, target, rows.x)
    start = pick_start(story, target, vectors, rows, rng) if start is None else start
    mode, _, _ = ascend(target, start, rows, (), Settings(1, 200, 1e-4, rows.n, False), jacobian=True)
    spread = target.spread(mode, rows, rng)
    centre = vectors.median(0).values
    width = 0.5 * (vectors - centre).abs().median(0).values.clamp(min=1e-6)
    guesses = [(mode, spread), (centre, width if spread.dim() == 1 else torch.diag(width))]

    def elbo(guess: tuple[Tensor, Tensor]) -> float:
        guide = normal(*guess)
        return float(
            np.mean(
                [
                    _height(target, vector, rows) - float(guide.log_prob(vector))
                    for vector in guide.sample((_PRIOR_DRAWS,))
                ]
            )
        )

    return max(((elbo(guess), *guess) for guess in guesses), key=lambda found: found[0])


def _rates(story: UserStory, given: float | None) -> Callable[[str, Tensor], float]:
    def rate(name: str, leaf: Tensor) -> float:
        in_network = isinstance(leaf, torch.nn.Parameter) and not (
            isinstance(story.guide, AutoGuide) and any(leaf is own for own in story.guide.parameters())
        )
        return given or (_NETWORK_RATE if in_network else _RATE)

    return rate


def _leaves() -> tuple:
    return tuple(leaf for _, leaf in pyro.get_param_store().named_parameters())


def _by_mode(story: UserStory, rows: Rows, settings: Settings, rng: np.random.Generator, rate: float | None) -> Fit:
    target, sample = target_of(story, rows.x), rows.sample(GUESS_ROWS, rng)
    start = pick_start(story, target, prior_vectors(story, target, sample.x), sample, rng, _leaves())
    vector, history, converged = ascend(target, start, rows, _leaves(), settings, jacobian=False)
    if not math.isfinite(history[-1]):
        raise ValueError(
            "The log joint is not finite at any starting point. Check that the data lie in each site's support."
        )
    return Fit(target.space.constrain(vector)[0], np.array(history), converged)


def _mean_sites(story: UserStory, draws: Params) -> Params:
    """The mean of each global site; in the free space where the plain mean would leave the support."""
    nodes, means = story.runner.sites(story.example(), {}), {}
    for name in story.structure.named("global"):
        support, means[name] = nodes[name]["fn"].support, draws[name].mean(0)
        if not support.check(means[name]).all():
            transform = torch.distributions.biject_to(support)
            means[name] = transform(transform.inv(draws[name]).mean(0))
    return means


def _by_our_guide(
    story: UserStory, rows: Rows, settings: Settings, rng: np.random.Generator, rate: float | None
) -> Fit:
    target = target_of(story, rows.x)
    _, centre, spread = first_guess(story, target, None, rows, rng)
    size = rows.n if story.has_locals else batch_size(rows, settings.batch_size)
    centre, spread, history, converged = fit_normal(
        target, centre, spread, rows, size, settings, rng, _rates(story, rate)
    )
    story.approximation = {"centre": centre, "spread": spread}
    draws = (
        stack([target.space.constrain(vector)[0] for vector in normal(centre, spread).sample((_GUIDE_DRAWS,))])
        if story.structure.named("global")
        else {}
    )
    return Fit(_mean_sites(story, draws), history, converged)


def _by_their_guide(
    story: UserStory, rows: Rows, settings: Settings, rng: np.random.Generator, rate: float | None
) -> Fit:
    structure, model, guide = story.structure, story.runner.model, story.guide or (lambda *_: None)
    if story.runner.enumerates:
        elbo = TraceEnum_ELBO(max_plate_nesting=structure.nesting, strict_enumeration_warning=False)
        model, guide = Fix(structure, {})(model), Fix(structure, {})(guide)
    else:
        elbo = Trace_ELBO(max_plate_nesting=structure.nesting)
    size = rows.n if structure.fixed_rows else structure.block or batch_size(rows, settings.batch_size)
    has_gaps, last = bool(rows.x.isnan().any()), (rows.take(slice(0)), structure.arguments(rows.x[:1]))
    # Handlers wrap the model and the guide, so that they act before the ELBO's own. Each costs time, so none is idle.
    handlers = [ScaleRows(structure.plate, rows.total)] * (size != rows.total)
    handlers += [InOrder(structure.plate, rescale=False)] * (structure.block > 0 and not structure.fixed_rows)
    handlers += [InDouble()] * (story.runner.enumerates and "float64" in structure.dtypes)

    def loss(batch: Rows) -> Tensor:
        nonlocal last
        if batch is not last[0]:
            last = batch, structure.arguments(batch.x)
        own_model, own_guide = Gaps(structure, batch.x)(model) if has_gaps else model, guide
        for handler in handlers:
            own_model, own_guide = handler(own_model), handler(own_guide)
        return elbo.differentiable_loss(own_model, own_guide, *last[1])

    history, converged = train(loss, minibatches(rows, size, rng), rows.total, settings, _rates(story, rate))
    names = structure.named("global")
    draws = guide_draws(lambda: story.guide(*last[1]), names, _GUIDE_DRAWS)[0] if names and story.guide else {}
    return Fit(_mean_sites(story, draws), history, converged)


def fit_story(
    build: Callable[[], UserStory],
    method: str,
    rows: Rows,
    settings: Settings,
    rng: np.random.Generator,
    rate: float | None,
) -> tuple[UserStory, Fit]:
    """The best of the restarts, each on a fresh copy of the user's code."""
    results, story = [], build()
    if method == "em":
        run = _by_mode
    else:
        run = _by_our_guide if story.guide is None and story.structure.named("global", "local") else _by_their_guide
    for _ in range(settings.n_init or ((8 if method == "em" else 3) if story.runner.enumerates else 1)):
        story = build()
        with story.running(rng):
            fit = run(story, rows, settings, rng, rate)
            story.code.remember()
        results.append((story, fit))
    for module in (module for story, _ in results for module in story.code.modules):
        module.eval()
    return max(results, key=lambda result: result[1].history[-1 if method == "em" else -40 :].mean())
