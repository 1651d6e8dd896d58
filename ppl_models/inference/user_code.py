"""Running users' Pyro callables with parameter values that belong to one fitted model.

Pyro keeps parameters in a global store, or in modules that the user may share. ``UserCode`` keeps the values itself and
lends them to whichever tensors a run creates.
"""

import copy
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pyro
import torch
from pyro.infer.autoguide import AutoGuide
from pyro.poutine.messenger import Messenger
from torch import Tensor, nn

from ppl_models.components.base import Params
from ppl_models.inference.guides import new_prefix
from ppl_models.inference.runtime import isolated


class _Lend(Messenger):
    """Give each parameter its fitted value when a run first meets it. With a prefix, also rename it."""

    def __init__(self, values: Params, prefix: str = "") -> None:
        super().__init__()
        self.values, self.prefix = values, prefix
        self.met: dict[str, weakref.ref] = {}
        self.borrowed: list[tuple[Tensor, Tensor]] = []

    def _pyro_param(self, msg: dict) -> None:
        name = self.prefix + msg["name"]
        # A PyroModule puts some parameters into the store itself, and then asks for them without a starting value.
        if not msg["name"].startswith(self.prefix) and (msg["args"][1:] or name in pyro.get_param_store()):
            msg["name"], msg["args"] = name, (name, *msg["args"][1:])

    def _pyro_post_param(self, msg: dict) -> None:
        store, name = pyro.get_param_store(), msg["name"].removeprefix(self.prefix)
        leaf = store._params[msg["name"]]
        if name in self.met and self.met[name]() is leaf:
            return
        self.met[name] = weakref.ref(leaf)
        self.borrowed.append((leaf, leaf.data))
        value = self.values.get(name, leaf.data)
        if value.shape != leaf.shape:
            raise ValueError(
                f"Parameter {name!r} has shape {tuple(leaf.shape)}, but was fitted with {tuple(value.shape)}. "
                "A parameter with an entry for each row serves only the training rows."
            )
        leaf.data = value.to(leaf, copy=True)
        msg["value"] = store[msg["name"]]


def _copied(functions: tuple) -> tuple:
    """A deep copy. Copying an AutoGuide makes both it and its copy forget their model, so that is put back."""
    guides = [part for one in functions if isinstance(one, AutoGuide) for part in one.modules()]
    links = [(guide, guide._model, guide.master) for guide in guides if isinstance(guide, AutoGuide)]
    copies: dict = {}
    try:
        twins = copy.deepcopy(functions, copies)
    finally:
        for guide, model, master in links:
            guide._model, guide.master = model, master
    for guide, model, _ in links:
        copies[id(guide)]._model = copy.deepcopy(model, copies)
    return twins


class UserCode:
    """Private copies of some callables, and the unconstrained values of their parameters."""

    def __init__(self, *functions: Any) -> None:
        self.functions = _copied(functions)
        self.values: Params = {}

    @property
    def modules(self) -> list[nn.Module]:
        """The modules that the callables are, or are methods of."""
        owners = (getattr(function, "__self__", function) for function in self.functions)
        return list({id(owner): owner for owner in owners if isinstance(owner, nn.Module)}.values())

    @contextmanager
    def running(self, rng: np.random.Generator, device: torch.device) -> Iterator[None]:
        """``isolated``, with our values in place. Afterwards every borrowed tensor holds what it held before."""
        with isolated(rng, device), _Lend(self.values) as lent:
            try:
                yield
            finally:
                for leaf, before in reversed(lent.borrowed):
                    leaf.data, leaf.grad = before, None
                    vars(leaf).pop("unconstrained", None)  # the store's weak reference, which cannot be pickled

    def remember(self) -> None:
        """Keep the current store's values, other than those of our own guides."""
        named = pyro.get_param_store().named_parameters()
        self.values = {name: leaf.detach().clone() for name, leaf in named if not name.startswith("ppl_models.")}

    def state(self) -> Params:
        """Everything fitted: the values, and the modules' buffers, such as batch statistics."""
        buffers = {
            f"buffer {i} {name}": value
            for i, module in enumerate(self.modules)
            for name, value in module.named_buffers()
        }
        return self.values | buffers

    def load_state(self, state: Params) -> None:
        self.values = {}
        for name, buffer in self.state().items():
            buffer.copy_(state.get(name, buffer))
        self.values = {name: value for name, value in state.items() if not name.startswith("buffer ")}

    def hand_out(self) -> tuple["UserCode", Callable[[Callable], Callable]]:
        """A copy for the user to run, and a wrapper that gives its callables our values under names of their own."""
        twin, prefix = UserCode(*self.functions), new_prefix() + "."
        twin.values = self.values
        for function in twin.functions:
            if isinstance(function, AutoGuide):
                function._pyro_context.used = False  # Pyro renames only a module that has never run
                function._pyro_set_supermodule(prefix + function._pyro_name, function._pyro_context)
        return twin, _Lend(self.values, prefix)
