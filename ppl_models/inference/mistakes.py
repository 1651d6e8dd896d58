"""The usual mistakes in a model or guide, found on a trial run and explained with the site, its shapes and a remedy."""

from collections.abc import Callable, Iterable
from typing import Any

import pyro
import torch
from pyro.poutine.messenger import Messenger
from pyro.poutine.util import site_is_subsample
from torch import Tensor, nn

_PLATE_OR_EVENT = (
    "Each batch dimension needs a pyro.plate, counted from the right. Move dimensions that belong to one draw, such as "
    "a row's columns, into the event with .to_event(1), and squeeze a trailing dimension of size 1 from the data."
)


class DtypeMistake(ValueError):
    """A run failed because it mixed dtypes."""


def sample_sites(trace: Any) -> dict[str, dict]:
    return {
        name: site for name, site in trace.nodes.items() if site["type"] == "sample" and not site_is_subsample(site)
    }


def describe(site: dict) -> str:
    fn, plates = site["fn"], {frame.name: frame.size for frame in site["cond_indep_stack"]}
    value = "" if site["value"] is None else f", its value has shape {tuple(site['value'].shape)}"
    return (
        f"Site {site['name']!r} has batch shape {tuple(fn.batch_shape)} and event shape {tuple(fn.event_shape)}"
        f"{value}, and it lies in {f'the plates {plates}' if plates else 'no plate'}."
    )


def _explain(error: Exception, where: str) -> ValueError:
    text = str(error).split("Trace Shapes:")[0].strip()
    if any(sign in text for sign in ("dtype", "scalar type", "must be long", "Double", "Float")):
        remedy = "It mixes dtypes. Convert the data, or the model's tensors and modules, with .float() or .double()."
        return DtypeMistake(f"{where} {text}\n{remedy}")
    if "support" in text or "constraint" in text:
        remedy = "Use a distribution whose support holds the value, and give a scale a positive constraint or prior."
        return ValueError(f"{where} {text[:300]}\n{remedy}")
    return ValueError(f"{where} {text}\n{_PLATE_OR_EVENT if 'shape' in text.lower() or 'size' in text else ''}".strip())


class _Watch(Messenger):
    last = "before its first site"

    def _pyro_post_sample(self, msg: dict) -> None:
        if not site_is_subsample(msg):
            value = msg["value"]
            self.last = f"after site {msg['name']!r}, whose value has shape {tuple(value.shape)} and {value.dtype}"


def trial(function: Callable, role: str, enumerated: bool = False) -> Any:
    """Trace ``function()``, with each site's ``log_prob`` filled in and its shape checked."""
    watch = _Watch()
    with pyro.validation_enabled():
        try:
            trace = pyro.poutine.trace(watch(function)).get_trace()
        except (RuntimeError, ValueError, IndexError) as error:
            raise _explain(error, f"The {role} failed {watch.last}:") from error
        for site in sample_sites(trace).values():
            try:
                site["log_prob"] = site["fn"].log_prob(site["value"])
            except (RuntimeError, ValueError) as error:
                raise _explain(error, f"In the {role}: {describe(site)}") from error
            plated = {frame.dim for frame in site["cond_indep_stack"]}
            shape = tuple(site["log_prob"].shape)
            if not enumerated and any(size > 1 and dim not in plated for dim, size in enumerate(shape, -len(shape))):
                raise ValueError(
                    f"In the {role}: {describe(site)} Its log density has shape {shape}. {_PLATE_OR_EVENT}"
                )
    return trace


def is_discrete(site: dict) -> bool:
    return bool(site["fn"].has_enumerate_support or site["fn"].support.is_discrete)


def _escapes(guess: dict, site: dict) -> bool:
    """Whether the guide can draw a value that the model rules out."""
    support = guess["fn"].support
    if isinstance(guess["fn"], pyro.distributions.Delta):
        values = guess["value"]
    elif is_discrete(guess) or is_discrete(site):
        return is_discrete(guess) != is_discrete(site)
    else:  # the edges of its own support, which draws might take thousands of steps to reach
        transform = torch.distributions.biject_to(support)
        free = transform.inv(guess["value"].detach())
        values = torch.stack([transform(torch.full_like(free, far)) for far in (-9.0, 9.0)] + [guess["value"]])
    return not bool(site["fn"].support.check(values).all())


def check_guide(guide: Any, model: Any) -> None:
    """Compare the traces of a guide and of its model."""
    guesses, sites = sample_sites(guide), sample_sites(model)
    latent = [name for name, site in sites.items() if not site["is_observed"]]
    for name, guess in guesses.items():
        if name not in latent and not guess["infer"].get("is_auxiliary") and not guess["is_observed"]:
            raise ValueError(
                f"The guide samples {name!r}, but the model's latent sites are {latent}. Remove or rename it."
            )
    for name in latent:
        site, guess = sites[name], guesses.get(name, {})
        if not guess:
            if not site["fn"].has_enumerate_support:
                raise ValueError(
                    f"The guide has no site {name!r}. Add pyro.sample({name!r}, ...). In the model: {describe(site)}"
                )
            continue
        plates = [{frame.name for frame in one["cond_indep_stack"]} for one in (guess, site)]
        if (
            guess["fn"].shape() != site["fn"].shape()
            or guess["fn"].event_dim != site["fn"].event_dim
            or plates[0] != plates[1]
        ):
            raise ValueError(
                f"The guide and the model disagree.\nGuide: {describe(guess)}\nModel: {describe(site)}\n"
                "Give both the same plates and the same .to_event()."
            )
        if _escapes(guess, site):
            raise ValueError(
                f"At site {name!r}, of shape {tuple(site['fn'].shape())}, the guide has support {guess['fn'].support} "
                f"but the model has {site['fn'].support}. Use a guide with the model's support, such as LogNormal for "
                "a positive value or Beta for a probability."
            )


def check_registered(traces: Iterable[Any]) -> None:
    """Stock SVI silently leaves a module untrained if ``pyro.module`` was not called on it."""
    known = {id(leaf) for _, leaf in pyro.get_param_store().named_parameters()}
    seen: set = set()
    for trace in traces:
        for name, site in sample_sites(trace).items():
            pending = [site["log_prob"].grad_fn]
            while pending:
                if (node := pending.pop()) is not None and node not in seen:
                    seen.add(node)
                    leaf: Tensor | None = getattr(node, "variable", None)
                    if isinstance(leaf, nn.Parameter) and id(leaf) not in known:
                        raise ValueError(
                            f"Site {name!r} depends on a torch parameter of shape {tuple(leaf.shape)} that Pyro does "
                            "not know, so it would never be trained. Call pyro.module(name, module) with a name of its "
                            "own, or freeze it with .requires_grad_(False)."
                        )
                    pending += [parent for parent, _ in node.next_functions]
