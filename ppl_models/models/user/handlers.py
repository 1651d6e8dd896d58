"""The effect handlers under which a user's model runs."""

from collections.abc import Callable

import torch
from pyro.distributions import Distribution, MaskedDistribution
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.distributions.gaps import Unobserved
from ppl_models.models.user.structure import Structure


class InOrder(Messenger):
    """Make a plate that subsamples take the first rows, in order, and count each once."""

    def __init__(self, plate: str | None = None, rescale: bool = True) -> None:
        super().__init__()
        self.plate, self.rescale = plate, rescale

    def _pyro_sample(self, msg: dict) -> None:
        if site_is_subsample(msg) and self.plate in (None, msg["name"]) and msg["value"] is None:
            msg["value"] = torch.arange(min(msg["fn"].size, msg["fn"].subsample_size or msg["fn"].size))
        for frame in msg["cond_indep_stack"] if self.rescale else ():
            if frame.name == self.plate:
                msg["scale"] = msg["scale"] * frame.size / frame.full_size


class Fix(Messenger):
    """Hold sites at ``values``, whose local ones have the rows first, and enumerate the other discrete sites."""

    def __init__(self, structure: Structure, values: Params, enumerated: bool = True) -> None:
        super().__init__()
        self.structure, self.values, self.enumerated = structure, values, enumerated

    def _pyro_sample(self, msg: dict) -> None:
        site = self.structure.sites.get(msg["name"])
        if site is not None and site.kind != "observed" and msg["name"] in self.values:
            msg["value"], msg["is_observed"] = self.structure.as_sampled(msg["name"], self.values[msg["name"]]), True
            msg["infer"] = {}
        elif site is not None and site.kind == "discrete":
            msg["infer"] = {"enumerate": "parallel"} if self.enumerated else {}


class Gaps(Messenger):
    """Leave the gaps of ``x`` out of the observed sites. With ``drawn``, fill them by sampling, and keep the result."""

    def __init__(self, structure: Structure, x: Tensor, drawn: Params | None = None) -> None:
        super().__init__()
        self.structure, self.all_gaps, self.drawn = structure, x.isnan(), drawn
        self.gaps, self.any = self.all_gaps, bool(self.all_gaps.any())

    def _pyro_post_sample(self, msg: dict) -> None:
        if self.any and msg["name"] == self.structure.plate and site_is_subsample(msg):
            self.gaps = self.all_gaps[msg["value"]]

    def _pyro_sample(self, msg: dict) -> None:
        name, site = msg["name"], self.structure.sites.get(msg["name"])
        if self.any and site is not None and site.cells and (gaps := self.gaps[:, site.cells]).any():
            gaps = self.structure.as_sampled(name, gaps.reshape(len(gaps), *site.shape))
            msg["fn"] = fn = Unobserved(msg["fn"], gaps, name)
            if self.drawn is not None:
                filled = fn.conditioned(fn.whole.sample().reshape(gaps.shape), msg["value"])
                msg["value"] = self.drawn[name] = filled.to(msg["value"].dtype)


class Choose(Messenger):
    """Give each unset latent site the value that ``choose`` finds for it."""

    def __init__(self, choose: Callable[[dict], Tensor | None]) -> None:
        super().__init__()
        self.choose = choose

    def _pyro_sample(self, msg: dict) -> None:
        if msg["value"] is None and not site_is_subsample(msg):
            msg["value"] = self.choose(msg)


class _Widened(MaskedDistribution):
    score_parts = Distribution.score_parts

    def log_prob(self, value: Tensor) -> Tensor:
        return self.base_dist.log_prob(value).double()


class InDouble(Messenger):
    """Give every log density in float64. Pyro's enumeration fails on float32 parameters beside float64 data."""

    def _pyro_sample(self, msg: dict) -> None:
        if not site_is_subsample(msg):
            msg["fn"] = _Widened(msg["fn"], True)
