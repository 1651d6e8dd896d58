"""The story of a network whose output is the distribution of y given x."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppl_models.components.base import Params
from ppl_models.components.heads import Heads, Seen
from ppl_models.components.layers import perceptron
from ppl_models.distributions.rows import FromOutputs
from ppl_models.inference.runtime import isolated
from ppl_models.io.schema import Schema
from ppl_models.kernels.rows import Rows
from ppl_models.models.neural.family import NetLearner, NeuralFamily, own_copy
from ppl_models.models.states import count_rows

BLOCK_ROWS = 2048


class Conditional(NeuralFamily):
    """A row is its inputs followed by its targets."""

    def story(
        self, net: Any, prefix: str, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None
    ) -> Tensor:
        """The network reads each row's inputs, and its outputs are the parameters of that row's targets."""
        pyro.module(prefix, net)
        with pyro.plate("rows", count_rows(x, None), dim=-1):
            log_weights, outputs = net(net.features(x))
            if net.n_components > 1:
                k = pyro.sample("component", dist.Categorical(logits=log_weights), infer={"enumerate": "parallel"})
            else:
                k = torch.tensor(0)
            chosen = outputs[torch.arange(len(outputs)), k]
            return pyro.sample("y", FromOutputs(net.heads, chosen, self.n_targets), obs=y)

    def __init__(self, schemas: Sequence[Schema], design: dict[str, Any], prior: Params, network: Any) -> None:
        self.n_inputs, self.n_targets = (len(schema.columns) for schema in schemas)
        build = partial(
            Network, schemas[0], schemas[1], design, prior, None if network is None else own_copy(network, "network")
        )
        super().__init__(build, prior, self.n_inputs + self.n_targets)
        with torch.no_grad():
            self.template.eval()(self.template.features(prior["mean"].new_full((3, self.n_inputs), math.nan)))

    def log_prob(self, params: Params, x: Tensor) -> Tensor:
        net = self.bound(params)
        return torch.cat([net.log_prob(*net.read(part)).double() for part in x.split(BLOCK_ROWS)])

    def targets(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        """Run the story once for each row of inputs."""
        with isolated(rng, self.device):
            parts = x[:, : self.n_inputs].split(BLOCK_ROWS) if len(x) else ()
            drawn = [self.story(self.bound(params), "net", part.to(self.device)).cpu() for part in parts]
        return torch.cat([torch.empty(0, self.n_targets, dtype=torch.float64), *drawn])

    def _with_targets(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        return torch.cat([x[:, : self.n_inputs].cpu(), self.targets(params, x, rng)], 1)

    def replicate(self, draws: Params, x: Tensor, rows: Tensor, rng: np.random.Generator) -> Tensor:
        return self._with_targets({name: value[0] for name, value in draws.items()}, x[rows], rng)[None]

    def checks(self, params: Params, x: Tensor, n: int, rng: np.random.Generator) -> dict[str, tuple]:
        return {"posterior": (None, self._with_targets(params, x.repeat(n, 1), rng).unflatten(0, (n, -1)))}

    def denoise(self, *args: Any, **kwargs: Any) -> Tensor:
        raise ValueError("ConditionalDensity has no model of X. Use predict or sample for y, or model both with VAE.")

    impute = draw_gaps = denoise


class Network(nn.Module):
    def __init__(self, inputs: Schema, targets: Schema, design: dict[str, Any], prior: Params, body: Any) -> None:
        super().__init__()
        self.n_inputs, self.n_components, self.marks_gaps = len(inputs.columns), design["n_components"], design["gaps"]
        parts = slice(self.n_inputs), slice(self.n_inputs, None)
        own = [{name: prior[name][part] for name in ("mean", "scale", "min_sd")} for part in parts]
        self.inputs, self.heads = (
            Heads(inputs.columns, own[0], "row"),
            Heads(targets.columns, own[1], design["variance"]),
        )
        self.marks_gaps &= body is None
        n_features, resting = self.inputs.n_features(self.marks_gaps), self.heads.resting().repeat(self.n_components, 1)
        self.input_shape = (
            inputs.row_shape if body is not None and math.prod(inputs.row_shape) == n_features > 1 else (-1,)
        )
        if self.n_components > 1:  # the components start apart, each with a logit after its other outputs
            start, stop = sum(self.heads.widths[:2]), sum(self.heads.widths[:4])
            resting[:, start:stop] += torch.linspace(-1, 1, self.n_components).to(resting)[:, None]
            resting = torch.cat([resting, resting[:, :1] * 0], 1)
        self.width = resting.numel()
        self.body = (
            perceptron(n_features, design["hidden"], resting.flatten(), design["dropout"])
            if body is None
            else own_copy(body, "network")
        )

    @property
    def dtype(self) -> torch.dtype:
        return self.heads.get_buffer("floor").dtype

    def features(self, x: Tensor) -> Tensor:
        return self.inputs.features(self.inputs.read(x, self.dtype), self.marks_gaps)

    def read(self, rows: Tensor) -> tuple[Tensor, Seen]:
        return self.features(rows[:, : self.n_inputs]), self.heads.read(rows[:, None, self.n_inputs :], self.dtype)

    def forward(self, features: Tensor) -> tuple[Tensor, Tensor]:
        """Each component's log weight (N, K) and outputs (N, K, W)."""
        try:
            out = self.body(features.reshape(len(features), *self.input_shape))
        except RuntimeError as error:
            raise ValueError(f"network cannot take rows of {features.shape[1]} numbers: {error}") from error
        if not isinstance(out, Tensor) or out.numel() != len(features) * self.width:
            raise ValueError(f"network must return a tensor of {self.width} numbers for each row.")
        out = out.reshape(len(features), self.n_components, -1).to(self.dtype)
        return (out[..., -1].log_softmax(1), out[..., :-1]) if self.n_components > 1 else (out[..., 0] * 0, out)

    def log_prob(self, features: Tensor, targets: Seen) -> Tensor:
        log_weights, outputs = self(features)
        return self.scored(log_weights, outputs, targets)

    def scored(self, log_weights: Tensor, outputs: Tensor, targets: Seen) -> Tensor:
        terms = self.heads.log_prob(outputs, targets)
        return (log_weights + terms).logsumexp(1) if self.n_components > 1 else terms[:, 0]


class Likelihood(NetLearner):
    def __init__(self, family: Conditional, rows: Rows, in_bfloat16: bool) -> None:
        super().__init__(family, in_bfloat16)
        self.features, self.targets = self.net.read(rows.x)

    def loss(self, rows: Tensor, epochs: float) -> Tensor:
        with self.precision:
            log_weights, outputs = self.net(self.features[rows])
        return -self.net.scored(log_weights, outputs, self.targets.take(rows)).mean()

    def judge(self, net: Any, x: Tensor) -> Tensor:
        return net.log_prob(*net.read(x))
