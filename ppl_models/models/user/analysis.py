"""Working out a model's structure from trial runs."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pyro
import torch
from torch import Tensor

from ppl_models.inference import mistakes
from ppl_models.inference.user_code import UserCode
from ppl_models.models.user.handlers import Fix, InOrder
from ppl_models.models.user.structure import Site, Structure

_PROBE_ROWS = 251  # a prime, so that no other plate is likely to have this size


def probe_rows(x: Tensor, n: int) -> Tensor:
    return x if n == len(x) else x[torch.from_numpy(np.random.default_rng(0).permutation(n) * len(x) // n)]


def _run(functions: tuple, structure: Structure, x: Tensor) -> tuple[Any, dict]:
    """Try fresh copies of the model and of any guide. Return the model's trace and the parameters' shapes."""
    code, arguments = UserCode(*functions), structure.arguments(x)
    with code.running(np.random.default_rng(0), x.device), InOrder(), torch.enable_grad():
        model, *guides = code.functions
        traces = [mistakes.trial(lambda: model(*arguments), "model")]
        for guide in guides:
            traces.append(mistakes.trial(lambda: guide(*arguments), "guide"))  # noqa: B023
            mistakes.check_guide(traces[1], traces[0])
            traces.append(
                mistakes.trial(
                    lambda: pyro.poutine.replay(model, traces[1])(*arguments), "model, given the guide's values,"
                )
            )
        mistakes.check_registered(traces)
        return traces[0], {name: leaf.shape for name, leaf in pyro.get_param_store().named_parameters()}


def _first_run(functions: tuple, structure: Structure, x: Tensor) -> tuple[Tensor, Any, dict]:
    """A run on a few rows or, for a model that has their number written in, on all of them."""
    try:
        few = probe_rows(x, _PROBE_ROWS)
        trace, shapes = _run(functions, structure, few)
        _row_plate(trace, len(few))
    except (ValueError, AssertionError):
        return x, *_run(functions, structure, x)
    return few, trace, shapes


def _is_data(site: dict) -> bool:
    return site["is_observed"] and not site["infer"].get("_deterministic")


def _row_plate(trace: Any, n: int) -> Any:
    observed = [site for site in mistakes.sample_sites(trace).values() if _is_data(site)]
    if not observed:
        raise ValueError("The model observes nothing. Pass the data to a site: pyro.sample(name, distribution, obs=x).")
    frames = [
        frame for site in observed for frame in site["cond_indep_stack"] if frame.vectorized and frame.full_size == n
    ]
    for site in observed:
        outside = not any(frame.name == frames[0].name for frame in site["cond_indep_stack"]) if frames else True
        if outside and (not frames or n in site["value"].shape):
            raise ValueError(
                f"{mistakes.describe(site)} It needs a plate over the {n} rows: observe them all at one site, "
                "inside `with pyro.plate('rows', len(x)):`, and not in a loop."
            )
    return frames[0]


def _match(value: Tensor, cells: Tensor, used: set[int]) -> list[int]:
    """The columns of ``cells`` that equal those of ``value``; nothing if the site observes something else."""
    width = value.shape[1]
    for start in sorted(range(cells.shape[1] - width + 1), key=lambda start: start in used):
        if torch.equal(cells[:, start : start + width], value):
            return list(range(start, start + width))
    found: list[int] = []
    for column in value.T:
        equal = (cells == column[:, None]).all(0).nonzero()[:, 0].tolist()
        if not equal:
            return []
        found.append(min(equal, key=lambda j: j in used or j in found))
    return found


def _classify(structure: Structure, trace: Any, x: Tensor) -> None:
    cells = torch.cat([argument.reshape(len(x), -1).double() for argument in structure.arguments(x)], 1)
    for name, node in mistakes.sample_sites(trace).items():
        event_dim, shape = node["fn"].event_dim, list(node["value"].shape)
        plates = {frame.name: frame.dim - event_dim for frame in node["cond_indep_stack"] if frame.vectorized}
        structure.nesting = max([structure.nesting, *(-axis - event_dim for axis in plates.values())])
        in_rows = structure.plate in plates and -plates[structure.plate] <= len(shape)
        if node["infer"].get("_deterministic"):
            structure.derived[name] = Site("derived", shape, {}, event_dim)
        if node["is_observed"] and not (_is_data(node) and in_rows and node["value"].numel()):
            continue
        if in_rows:
            del shape[plates[structure.plate]]
        if node["is_observed"]:
            kind = "observed"
        elif not mistakes.is_discrete(node):
            kind = "local" if in_rows else "global"
        elif in_rows and node["fn"].has_enumerate_support:
            kind = "discrete"
        else:
            raise ValueError(
                f"{mistakes.describe(node)} A discrete latent site is summed out, so it must lie in the plate over the "
                "rows and take one of finitely many values. Replace .to_event() by a plate, or use a continuous site."
            )
        structure.sites[name] = site = Site(kind, shape, plates, event_dim)
        if kind == "observed":
            value = (
                structure.rows_first(name, node["value"]).flatten(1).double()
                if shape
                else node["value"].double()[:, None]
            )
            used = {j for other in structure.sites.values() for j in other.cells}
            site.cells = _match(value, cells[: len(value)], used)


def _trace_feeds(model: Callable, structure: Structure, x: Tensor) -> None:
    """Find the sites that change when an observed site's columns are moved to other rows."""
    code = UserCode(model)

    def nodes(rows: Tensor, values: dict) -> dict:
        with code.running(np.random.default_rng(0), x.device), InOrder(structure.plate):
            traced = pyro.poutine.trace(Fix(structure, values, enumerated=False)(code.functions[0]))
            found = mistakes.sample_sites(traced.get_trace(*structure.arguments(rows)))
            code.remember()
            return found

    first = nodes(x, {})
    for value in code.values.values():  # a parameter that starts at zero would hide a dependence
        value += 0.1
    latent = {name: first[name]["value"] for name in structure.named("global")}
    latent |= {name: structure.rows_first(name, first[name]["value"]) for name in structure.named("local", "discrete")}
    before = nodes(x, latent)
    for site in structure.sites.values():
        if site.cells:
            moved = x.clone()
            moved[:, site.cells] = x[:, site.cells].roll(1, 0)
            for name, node in nodes(moved, latent).items():
                if name in before and not node["infer"].get("_deterministic"):
                    with pyro.validation_enabled(False):
                        old, new = (one["fn"].log_prob(before[name]["value"]) for one in (before[name], node))
                    site.feeds += [name] * (not torch.allclose(old, new, equal_nan=True))


def analyse(model: Callable, candidates: list[Structure], x: Tensor, guide: Any) -> Structure:
    """Complete the first of ``candidates``, which differ in dtype, under which the model and guide run."""
    functions, errors = (model,) if guide is None else (model, guide), []
    for candidate in candidates:
        try:
            rows, trace, shapes = _first_run(functions, candidate, x)
            break
        except mistakes.DtypeMistake as error:
            errors.append(error)
    else:
        raise errors[0]
    frame = _row_plate(trace, len(rows))
    structure = replace(candidate, plate=frame.name, sites={}, derived={})
    if frame.size < frame.full_size:
        structure.block = frame.size
    try:
        other = probe_rows(x, structure.block or (_PROBE_ROWS - 10 if len(x) != _PROBE_ROWS - 10 else _PROBE_ROWS + 6))
        other_trace, other_shapes = _run(functions, structure, other)
        structure.fixed_rows = other_shapes != shapes
        structure.block = structure.block or len(x) * (other_trace.nodes[frame.name]["fn"].size != len(other))
    except (ValueError, AssertionError):
        structure.fixed_rows = True
        try:
            _row_plate(_run((model,), structure, other)[0], len(other))
        except (ValueError, AssertionError):
            structure.block = structure.block or len(x)
    _classify(structure, trace, rows)
    _trace_feeds(model, structure, rows)
    return structure
