"""The variational autoencoder's story, guide and networks."""

import math
from functools import partial
from typing import Any

import numpy as np
import pyro
import pyro.distributions as dist
import torch
from torch import Tensor, nn

from ppl_models.components.base import Params, require
from ppl_models.components.heads import Heads, Seen
from ppl_models.components.layers import ConvDecoder, ConvEncoder, perceptron
from ppl_models.distributions.rows import FromOutputs
from ppl_models.inference.family import check_possible
from ppl_models.inference.runtime import isolated
from ppl_models.io.schema import Schema
from ppl_models.kernels.products import product
from ppl_models.models.neural import codes
from ppl_models.models.neural.family import NeuralFamily, own_copy
from ppl_models.models.states import count_rows

_LOG_SCALES = -12.0, 4.0


class Autoencoder(NeuralFamily):
    score_kind = "estimate"

    def story(
        self, net: Any, prefix: str, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None
    ) -> Tensor:
        """Each row draws a code, which the decoder turns into the parameters of its columns."""
        pyro.module(f"{prefix}.generator", net.generator)
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            z = pyro.sample("z", net.generator.prior())
            return pyro.sample("x", FromOutputs(net.heads, net.decode(z), self.n_columns), obs=x)

    def guide(
        self, net: Any, prefix: str, x: Tensor | None = None, y: Tensor | None = None, n: int | None = None
    ) -> Any:
        """The encoder turns each row into a Gaussian over its code. With no rows to read, it is the prior."""
        pyro.module(f"{prefix}.encoder", net.encoder)
        with pyro.plate("rows", count_rows(x, n), dim=-1):
            if x is None:
                return pyro.sample("z", net.generator.prior())
            mean, log_scale = net.encode(net.heads.read(x, self.dtype))
            return pyro.sample("z", dist.Normal(mean, log_scale.exp()).to_event(1))

    def __init__(self, schema: Schema, design: dict[str, Any], prior: Params, encoder: Any, decoder: Any) -> None:
        own = [
            None if net is None else own_copy(net, name) for name, net in [("encoder", encoder), ("decoder", decoder)]
        ]
        super().__init__(partial(Networks, schema, design, prior, *own), prior, len(schema.columns))
        self.n_samples = design["n_importance_samples"]
        if design["network"] == "conv":  # convolutions in float64 are many times slower
            self.dtype = torch.float32
        self.template.try_out()

    def log_prob(self, params: Params, x: Tensor, n_samples: int | None = None) -> Tensor:
        found = codes.by_block(self.bound(params), x, n_samples or self.n_samples, lambda ways: ways.log_evidence())
        return found.double().where(~x.isnan().all(1), 0.0)

    def denoise(self, params: Params, x: Tensor, noise: Tensor | None) -> Tensor:
        net = self.bound(params)
        expected = codes.by_block(net, x, self.n_samples, lambda ways: ways.average(ways.profiles), noise)
        check_possible(-expected.sum(1).abs())
        exact = ~x.isnan() if noise is None else ~x.isnan() & ((noise == 0) | net.is_count)
        return x.where(exact, net.heads.point(expected))

    def impute(self, params: Params, x: Tensor) -> Tensor:
        out, gappy = x.clone(), x.isnan().any(1)
        if gappy.any():
            out[gappy] = self.denoise(params, x[gappy], None)
        return out

    def _decoded(self, net: Any, z: Tensor) -> Tensor:
        """A row for each code."""
        parts = z.flatten(end_dim=-2).split(codes.block_size(net))
        return torch.cat([net.heads.sample(net.decode(part)) for part in parts]).unflatten(0, z.shape[:-1])

    def draw_gaps(self, params: Params, x: Tensor, rng: np.random.Generator) -> Tensor:
        net, out, gappy = self.bound(params), x.clone(), x.isnan().any(1)
        rows, copies = (x[:1], len(x)) if x.stride(0) == 0 else (x[gappy], 1)  # one row, repeated
        if gappy.any():
            with isolated(rng, self.device):
                z = codes.by_block(
                    net, rows, max(self.n_samples, 8 * copies), lambda ways: ways.draw(copies), fixed=False
                )
                out[gappy] = x[gappy].where(~x[gappy].isnan(), self._decoded(net, z.flatten(0, 1)))
        return out

    def gap_draws(self, params: Params, x: Tensor, copies: int, rng: np.random.Generator) -> Tensor:
        net = self.bound(params)
        with isolated(rng, self.device):
            z = codes.by_block(net, x, max(self.n_samples, 2 * copies), lambda ways: ways.draw(copies), fixed=False)
            return self._decoded(net, z).where(x.isnan()[:, None], x[:, None])

    def checks(self, params: Params, x: Tensor, n: int, rng: np.random.Generator) -> dict[str, tuple]:
        """``n`` codes for each row, with a row decoded from each: given ``x``, and from the prior."""
        net = self.bound(params)
        with isolated(rng, self.device):
            given = codes.by_block(net, x, max(self.n_samples, 2 * n), lambda ways: ways.draw(n), fixed=False)
            drawn = {"posterior": given.transpose(0, 1), "prior": net.generator.prior().sample((min(n, 100), len(x)))}
            return {stage: (z, self._decoded(net, z)) for stage, z in drawn.items()}


class Generator(nn.Module):
    """The weights of the story: the prior over codes, the decoder, and the columns' noise."""

    def __init__(self, decoder: nn.Module, heads: Heads, n_latent: int, n_components: int) -> None:
        super().__init__()
        self.decoder, self.heads, self.is_mixture = decoder, heads, n_components > 1
        self.register_buffer("origin", torch.zeros(n_latent), persistent=False)
        if self.is_mixture:  # vectors, which weight decay leaves alone
            self.logits = nn.Parameter(torch.zeros(n_components))
            self.means = nn.Parameter(0.5 * torch.randn(n_components * n_latent))
            self.log_scales = nn.Parameter(torch.full((n_components * n_latent,), -0.2))

    def _components(self) -> tuple[Tensor, Tensor]:
        return self.means.reshape(len(self.logits), -1), self.log_scales.reshape(len(self.logits), -1).clamp(-4, 4)

    def prior(self) -> Any:
        if not self.is_mixture:
            return dist.Normal(self.origin, 1.0).to_event(1)
        means, log_scales = self._components()
        return dist.MixtureSameFamily(
            dist.Categorical(logits=self.logits), dist.Normal(means, log_scales.exp()).to_event(1)
        )

    def log_prior(self, z: Tensor) -> Tensor:
        """``prior().log_prob(z)``, with a mixture's distances from one matrix product."""
        constant = z.shape[-1] * math.log(2 * math.pi) / 2
        if not self.is_mixture:
            return -z.square().sum(-1) / 2 - constant
        means, log_scales = self._components()
        precisions = (-2 * log_scales).exp()
        offsets = self.logits.log_softmax(0) - (log_scales + precisions * means.square() / 2).sum(1) - constant
        slopes = torch.cat([precisions * means, -precisions / 2], 1)
        return product(torch.cat([z, z.square()], -1), slopes.T, offsets).logsumexp(-1)


class Networks(nn.Module):
    def __init__(self, schema: Schema, design: dict[str, Any], prior: Params, encoder: Any, decoder: Any) -> None:
        super().__init__()
        heads, self.n_latent, hidden = (
            Heads(schema.columns, prior, design["variance"]),
            design["n_latent"],
            design["hidden"],
        )
        self.marks_gaps, self.dropout, self.input_shape = (
            design["gaps"] and encoder is None,
            design["dropout"],
            tuple[int, ...]([-1]),
        )
        self.is_built_in = encoder is None and decoder is None
        self.is_count = torch.tensor([column.kind == "count" for column in schema.columns], device=prior["mean"].device)
        inputs, code = heads.n_features(self.marks_gaps), torch.tensor([0.0, -1.0]).repeat_interleave(self.n_latent)
        if is_conv := design["network"] == "conv":
            require(
                len(set(schema.kinds.values())) == 1 and not heads.sizes,
                "network='conv' needs pixels of one numeric kind.",
            )
        if encoder is not None:
            self.encoder = own_copy(encoder, "encoder")
            self.input_shape = schema.row_shape if schema.row_shape and inputs == len(schema.columns) else (-1,)
        elif is_conv:
            self.encoder = ConvEncoder(schema.row_shape, 1 + self.marks_gaps, hidden, code)
        else:
            self.encoder = perceptron(inputs, hidden, code)
        if decoder is not None:
            decoder = own_copy(decoder, "decoder")
        elif is_conv:
            decoder = ConvDecoder(self.n_latent, schema.row_shape, hidden[::-1], heads.resting())
        else:
            decoder = perceptron(self.n_latent, hidden[::-1], heads.resting())
        self.generator = Generator(decoder, heads, self.n_latent, design["n_prior_components"])
        self.activations = heads.width * (9 if is_conv else 1) + max(hidden, default=0) + design["n_prior_components"]

    @property
    def heads(self) -> Heads:
        return self.generator.heads

    @property
    def dtype(self) -> torch.dtype:
        return self.generator.get_buffer("origin").dtype

    def encode(self, seen: Seen) -> tuple[Tensor, Tensor]:
        """The mean and the log scale of each row's code."""
        features = nn.functional.dropout(self.heads.features(seen, self.marks_gaps), self.dropout, self.training)
        out = self.encoder(features.reshape(len(features), *self.input_shape))
        out = (torch.cat(tuple(out), -1) if isinstance(out, tuple | list) else out).to(self.dtype)
        if out.shape != (len(features), 2 * self.n_latent):
            raise ValueError(
                f"encoder must return {self.n_latent} means and as many log variances for each row, as a pair or side "
                f"by side, but gave {tuple(out.shape)} for {len(features)} rows. Is n_latent right?"
            )
        return out[:, : self.n_latent], (out[:, self.n_latent :] / 2).clamp(*_LOG_SCALES)

    def decode(self, z: Tensor) -> Tensor:
        out = self.generator.decoder(flat := z.reshape(-1, self.n_latent).to(self.dtype))
        if not isinstance(out, Tensor) or out.numel() != len(flat) * self.heads.width:
            found = tuple(out.shape) if isinstance(out, Tensor) else type(out).__name__
            raise ValueError(
                f"decoder must return {self.heads.width} numbers for each code, but gave {found} for {len(flat)}."
            )
        return out.reshape(*z.shape[:-1], self.heads.width).to(self.dtype)

    def try_out(self) -> None:
        blank = self.heads.mean.new_full((3, len(self.is_count)), math.nan)
        try:
            with torch.no_grad():
                self.eval().decode(self.encode(self.heads.read(blank, self.dtype))[0])
        except RuntimeError as error:
            inputs = self.heads.n_features(False) if self.input_shape == (-1,) else self.input_shape
            raise ValueError(
                f"The encoder gets rows of {inputs}, and the decoder codes of {self.n_latent}: {error}"
            ) from error
