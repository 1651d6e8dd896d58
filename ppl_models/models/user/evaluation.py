"""Running a user's model: exact sums over its discrete sites, expectations under them, and forward draws.

Everything here runs within ``UserCode.running``. ``values`` holds every global site and, rows first, every continuous
local one.
"""

import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import pyro
import torch
from pyro.infer import infer_discrete
from pyro.ops.contract import contract_tensor_tree
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.inference.mistakes import sample_sites
from ppl_models.kernels.chunks import split
from ppl_models.models.user.handlers import Choose, Fix, Gaps, InDouble, InOrder
from ppl_models.models.user.structure import Structure

Feature = Callable[[dict], Tensor]  # of a site; shaped like its value, with one more axis at the end
CHUNK_CELLS = 2**21
CHUNK_ROWS = 2**16


class Terms(NamedTuple):
    rows: Tensor  # each row's log joint, with its discrete sites summed out
    prior: Tensor  # the terms that belong to no row
    features: Params  # expectations over the discrete sites, rows first


def for_each(function: Callable[[Tensor], Any], items: Tensor, cells: int) -> Any:
    """Stack a tensor-valued function of each item. ``cells`` is the size of one call.

    One run of the model serves many items, unless it branches on their values or writes them into a tensor of its own.
    """
    first = function(items[0])  # parameters are created here, where they do not take on a batch axis
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "There is a performance drop")
            return torch.vmap(function, randomness="different", chunk_size=1 + CHUNK_CELLS // 8 // cells)(items)
    except (RuntimeError, ValueError):
        return torch.stack([first, *map(function, items[1:])])


class Runner:
    def __init__(self, model: Callable, structure: Structure) -> None:
        self.model, self.structure = model, structure
        self.per_row = set(structure.named("local", "discrete"))
        self.enumerates = bool(structure.named("discrete"))
        self.most_rows = structure.block or max(1, min(CHUNK_ROWS, CHUNK_CELLS // structure.width))

    def blocks(self, x: Tensor, values: Params) -> Iterator[tuple[slice, Tensor, Params]]:
        """Pieces that the model accepts. The last is padded if the model insists on one size."""
        block = self.structure.block
        starts = range(0, len(x), self.most_rows)
        parts = [slice(i, min(i + block, len(x))) for i in starts] if block else split(len(x), len(starts))
        for part in parts:
            index = torch.arange(part.start, part.start + block).clamp(max=len(x) - 1) if block else part
            yield (
                part,
                x[index],
                {name: value[index] if name in self.per_row else value for name, value in values.items()},
            )

    def bound(self, x: Tensor, values: Params, enumerated: bool, drawn: Params | None = None) -> Callable[[], Any]:
        """The model as a function of nothing, for one block."""

        def run() -> Any:
            with InOrder(self.structure.plate), Gaps(self.structure, x, drawn), Fix(self.structure, values, enumerated):
                return self.model(*self.structure.arguments(x))

        return run

    def sites(self, x: Tensor, values: Params) -> dict[str, dict]:
        """The sites of one forward run of a block."""
        return sample_sites(pyro.poutine.trace(self.bound(x, values, enumerated=False)).get_trace())

    def _add_up(self, trace: Any, n: int) -> tuple[Tensor, Tensor]:
        plate, sites = self.structure.plate, sample_sites(trace).values()
        terms: list[tuple[Tensor, int | None]] = []  # each with the axis of its rows, if it has one
        if self.enumerates:
            for site in sites:
                site["log_prob"] = site["log_prob"].double()
            trace.pack_tensors()
            tree: OrderedDict = OrderedDict()
            for site in sites:
                ordinal = frozenset(trace.plate_to_symbol[f.name] for f in site["cond_indep_stack"] if f.vectorized)
                tree.setdefault(ordinal, []).append(site["packed"]["log_prob"])
            summed = {dim for group in tree.values() for term in group for dim in term._pyro_dims}
            row = trace.plate_to_symbol[plate]
            for ordinal, group in contract_tensor_tree(tree, summed - set(trace.plate_to_symbol.values())).items():
                for term in group:
                    if row in ordinal and row not in term._pyro_dims:  # packing drops an axis of length one
                        terms.append((term[None], 0))
                    else:
                        terms.append((term, term._pyro_dims.index(row) if row in ordinal else None))
        else:
            terms = [
                (s["log_prob"], next((f.dim for f in s["cond_indep_stack"] if f.name == plate), None)) for s in sites
            ]
        rows = sum(
            term.double().movedim(axis, 0).reshape(term.shape[axis], -1).sum(1)
            for term, axis in terms
            if axis is not None
        )
        prior = sum((term.double().sum() for term, axis in terms if axis is None), torch.zeros((), dtype=torch.float64))
        return torch.as_tensor(rows).expand(n), prior

    def _block_terms(self, x: Tensor, values: Params, features: Mapping[str, Feature]) -> Terms:
        run = self.bound(x, values, enumerated=True)
        trace = pyro.poutine.trace(
            pyro.poutine.enum(run, -1 - self.structure.nesting) if self.enumerates else run
        ).get_trace()
        trace.compute_log_prob()
        if not features:
            return Terms(*self._add_up(trace, len(x)), {})
        # The expectation of f is the slope, at t = 0, of the log evidence once t f is added to the log joint.
        with torch.enable_grad():
            tilts = {}
            for name, feature in features.items():
                node, site = trace.nodes[name], self.structure.sites[name]
                value = feature(node).detach().double()
                shape = self.structure.as_sampled(name, torch.empty(len(x), *site.shape, device="meta")).shape
                tilts[name] = value.new_zeros(*shape, value.shape[-1], requires_grad=True)
                node["log_prob"] = node["log_prob"] + (tilts[name] * value).sum(tuple(range(-1 - site.event_dim, 0)))
            rows, prior = self._add_up(trace, len(x))
            slopes = torch.autograd.grad(rows.sum(), list(tilts.values()))
        axes = {name: self.structure.sites[name].plates[self.structure.plate] - 1 for name in tilts}
        return Terms(rows.detach(), prior, {name: slope.movedim(axes[name], 0) for name, slope in zip(tilts, slopes)})

    def each_block(
        self, x: Tensor, values: Params, features: Mapping[str, Feature] | None = None
    ) -> Iterator[tuple[slice, Terms]]:
        for part, rows, own in self.blocks(x, values):
            found, n = self._block_terms(rows, own, features or {}), part.stop - part.start
            yield part, Terms(found.rows[:n], found.prior, {name: value[:n] for name, value in found.features.items()})

    def terms(self, x: Tensor, values: Params, features: Mapping[str, Feature] | None = None) -> Terms:
        found = [terms for _, terms in self.each_block(x, values, features)]
        expectations = {name: torch.cat([terms.features[name] for terms in found]) for name in features or {}}
        return Terms(torch.cat([terms.rows for terms in found]), found[0].prior, expectations)

    def _gather(self, x: Tensor, values: Params, names: list[str], run: Callable[[Tensor, Params], Mapping]) -> Params:
        pieces = [(part.stop - part.start, run(rows, own)) for part, rows, own in self.blocks(x, values)]
        return {
            name: torch.cat([self.structure.rows_first(name, sites[name]["value"])[:n] for n, sites in pieces])
            for name in names
        }

    def prior_locals(self, x: Tensor, values: Params) -> Params:
        """The continuous local sites, drawn without regard to the observed ones."""

        def run(rows: Tensor, own: Params) -> Mapping:
            with Choose(lambda msg: msg["fn"].sample(*msg["args"], **msg["kwargs"])):  # ``vmap`` refuses ``rsample``
                return self.sites(rows, own)

        return self._gather(x, values, self.structure.named("local"), run)

    def posterior_states(self, x: Tensor, values: Params) -> Params:
        """The discrete sites, drawn from their joint posterior."""

        def run(rows: Tensor, own: Params) -> Mapping:
            decoded = infer_discrete(
                InDouble()(self.bound(rows, own, True)),
                first_available_dim=-1 - self.structure.nesting,
                strict_enumeration_warning=False,
            )
            return pyro.poutine.trace(decoded).get_trace().nodes

        return self._gather(x, values, self.structure.named("discrete"), run) if self.enumerates else {}

    def fill(self, x: Tensor, values: Params) -> Tensor:
        """``x`` with its gaps drawn forwards. Local sites that ``values`` lacks are drawn on the way."""
        structure, out = self.structure, x.clone()
        # A model may read an earlier site's columns from its argument, so it reruns once those have been drawn.
        stops = [name for name in structure.named("observed") if structure.sites[name].feeds]
        for part, rows, own in self.blocks(x, values):
            rows, own = rows.clone(), dict(own)
            for stop in [*stops, None]:
                drawn: Params = {}
                for name, node in sample_sites(
                    pyro.poutine.trace(self.bound(rows, own, False, drawn)).get_trace()
                ).items():
                    if name in drawn:
                        rows[:, structure.sites[name].cells] = (
                            structure.rows_first(name, drawn[name]).reshape(len(rows), -1).double()
                        )
                    elif name in self.per_row:
                        own[name] = structure.rows_first(name, node["value"])
                    if name == stop:
                        break
            out[part] = rows[: part.stop - part.start]
        return out.where(x.isnan(), x)
