"""The variational autoencoder."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.base import TransformerMixin
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Given
from ppl_models.estimator.verbs import Classifies
from ppl_models.inference.family import Fit
from ppl_models.inference.runtime import warn
from ppl_models.io.schema import Schema
from ppl_models.kernels.rows import Rows
from ppl_models.models.neural import codes
from ppl_models.models.neural.autoencoder import Autoencoder
from ppl_models.models.neural.base import LIKELIHOODS, read_columns
from ppl_models.models.neural.bounds import BoundLearner, Objective, closed_kl
from ppl_models.models.neural.figures import Pictured

_ACTIVE = 0.01  # the variance of a unit's mean over the rows (Burda et al. 2016)
_COLLAPSED = 0.1  # nats of KL in the whole code
_ROWS_FOR_DEPTH = 10_000  # with fewer, a table gets one hidden layer
_MOST_SAMPLED = 2**26  # numbers in one row's codes


def _units(net: Any, x: Tensor, weights: Tensor) -> dict[str, list[float]]:
    """For each dimension of the code: the variance of its mean over the rows, and its KL to the standard normal."""
    guides = [net.encode(net.heads.read(part, net.dtype)) for part in x.split(codes.block_size(net))]
    (mean, log_scale), shares = (torch.cat(part).double() for part in zip(*guides)), weights / weights.sum()
    if net.generator.is_mixture:  # measure against the Gaussian that has the prior's mean and variance
        prior = net.generator.prior()
        mean, log_scale = (mean - prior.mean) / prior.stddev, log_scale - prior.stddev.log()
    return {
        "variance": (shares @ (mean - shares @ mean).square()).tolist(),
        "kl": (shares @ closed_kl(mean, log_scale)).tolist(),
    }


@dataclass(eq=False, repr=False)
class VAE(TransformerMixin, Pictured, Classifies):
    """A variational autoencoder. ``docs/neural.md`` lists the options, whose defaults follow the data.

    The story, and the guide::

        z[i] ~ Normal(0, 1)                 z[i] ~ Normal(*encoder(x[i]))
        x[i] ~ likelihood(decoder(z[i]))

    Scores, imputations and conditional samples are estimates, by importance sampling.

    >>> X = np.random.default_rng(0).integers(2, size=(200, 1)).repeat(6, 1)
    >>> model = VAE(2, max_iter=30, tol=0, random_state=0).fit(X)
    >>> model.impute([[1, 1, 1, None, None, None]]).tolist()
    [[1, 1, 1, 1, 1, 1]]
    """

    n_latent: int | None = None
    likelihood: str = "auto"
    _: KW_ONLY
    network: str = "mlp"
    encoder: Any = None
    decoder: Any = None
    objective: str = "iwae"
    n_samples: int | None = None
    kl_warmup: float | None = None
    free_bits: float = 0.0
    n_prior_components: int = 1
    n_importance_samples: int = 1000

    def _detect(self, given: Given) -> Schema:
        checks.one_of(self.likelihood, "likelihood", ("auto", "mixed", *LIKELIHOODS))
        return read_columns(given.table, self.likelihood, self.column_types, given.weights, "VAE")

    def _design(self, given: Given, schema: Schema, x: Tensor) -> dict[str, Any]:
        checks.one_of(self.network, "network", ("mlp", "conv"))
        own = self.encoder is not None or self.decoder is not None
        require(not own or self.n_latent is not None, "Pass n_latent with your own encoder or decoder.")
        n, width = len(x) if given.weights is None else float(given.weights.sum()), x.shape[1]
        size = 2 ** int(np.clip(round(math.log2((n * width) ** 0.3 * 4.5)), 5, 9))
        n_latent = (
            int(np.clip(width // 2, 2, 32 if schema.row_shape else 96))
            if self.n_latent is None
            else checks.whole_number(self.n_latent, "n_latent")
        )
        require(n_latent <= 2**12, f"n_latent may be at most {2**12:,}.")
        hidden = (
            [size // 2]
            if self.network == "conv"
            else [size] * (1 if n < _ROWS_FOR_DEPTH and not schema.row_shape else 2)
        )
        return self._chosen(hidden) | {
            **self._variance("shared" if schema.row_shape else "column"),
            "n_latent": n_latent,
            "network": self.network,
            "gaps": bool(x.sum().isnan()),
            "weight_decay": float(np.clip(1000 / n, 0.01, 1)),
            "n_prior_components": checks.whole_number(self.n_prior_components, "n_prior_components"),
        }

    @staticmethod
    def _count(samples: Any, name: str, n_latent: int) -> int:
        require(
            checks.whole_number(samples, name) * n_latent <= _MOST_SAMPLED,
            f"{name} times n_latent may be at most 2^26.",
        )
        return int(samples)

    def _assemble(self, schema: Schema, design: dict[str, Any], prior: Params) -> Autoencoder:
        samples = self._count(self.n_importance_samples, "n_importance_samples", design["n_latent"])
        return Autoencoder(schema, design | {"n_importance_samples": samples}, prior, self.encoder, self.decoder)

    def _learner(self, family: Autoencoder, rows: Rows, batch_size: int, rng: np.random.Generator) -> BoundLearner:
        checks.one_of(self.objective, "objective", ("elbo", "iwae"))
        weighted, steps = self.objective == "iwae", math.ceil(rows.total / batch_size)
        n_samples = checks.whole_number(
            (8 if weighted else 1) if self.n_samples is None else self.n_samples, "n_samples"
        )
        warmup = min(300 / steps, self.max_iter / 4) if self.kl_warmup is None else self.kl_warmup
        warmup, free_bits = (
            value and checks.positive(value, name)
            for name, value in [("kl_warmup", warmup), ("free_bits", self.free_bits)]
        )
        require(
            not free_bits or self.n_prior_components == 1, "free_bits needs the standard normal prior, not a mixture."
        )
        is_safe = family.template.is_built_in and not sum(family.template.heads.counts[2:])
        return BoundLearner(
            family, rows, Objective(weighted, n_samples, warmup, free_bits), self._in_bfloat16(family, is_safe)
        )

    def _review(self, family: Autoencoder, fit: Fit, validation: Rows) -> dict[str, Any]:
        units = _units(family.bound(fit.params), validation.x, validation.weights)
        if (max(units["variance"]) <= _ACTIVE or sum(units["kl"]) < _COLLAPSED) and validation.n > 1:
            warn(
                "The code has collapsed: it says next to nothing about a row, so the columns are all but independent. "
                "If they should not be, train for longer, or raise kl_warmup or free_bits."
            )
        return {"units": units}

    @property
    def n_latent_(self) -> int:
        """The length of the code."""
        return self._net.n_latent

    def summary(self) -> pd.DataFrame:
        """For each dimension of the code, on the validation rows: its mean's variance, its KL, and if it is active."""
        self._check_fitted()
        units = pd.DataFrame(self._attributes["units"], self.get_feature_names_out())
        return units.assign(active=units["variance"] > _ACTIVE)

    @property
    def active_units_(self) -> int:
        """How many dimensions of the code vary with the row."""
        return int(self.summary()["active"].sum())

    @property
    def kl_per_dimension_(self) -> np.ndarray:
        """The mean KL of each of the code's dimensions, on the validation rows."""
        return self.summary()["kl"].to_numpy()

    def _rows_for(self, X: Any) -> tuple[Any, Tensor]:
        table, _, x = self._read(X)
        require(len(x) > 0, "X has no rows.")
        return table, x.to(self._device)

    def elbo(self, X: Any, n_samples: int = 100) -> pd.DataFrame:
        """Each row's ``elbo``, which is its ``reconstruction`` term less its ``kl``.

        The first is averaged over ``n_samples`` codes. The KL is in closed form, unless the prior is a mixture.
        """
        (table, x), net = self._rows_for(X), self._net

        def terms(ways: codes.Ways) -> Tensor:
            kl = ways.log_ratios.mean(1) if net.generator.is_mixture else closed_kl(*ways.guide).sum((1, 2))
            return torch.stack([ways.log_likelihoods.mean(1), kl], 1).double()

        found = codes.by_block(net, x, self._count(n_samples, "n_samples", net.n_latent), terms, plain=True)
        frame = pd.DataFrame(found.cpu().numpy(), getattr(table.source, "index", None), ["reconstruction", "kl"])
        return frame.assign(elbo=frame["reconstruction"] - frame["kl"])

    def importance_weighted_bound(self, X: Any, n_samples: int) -> np.ndarray:
        """``score_samples`` with this many codes a row. On average it is below the likelihood, and rises to it."""
        count = self._count(n_samples, "n_samples", self.n_latent_)
        return self._neural.log_prob(self.params_, self._rows_for(X)[1], count).cpu().numpy()

    def diagnose(self, X: Any) -> pd.Series:
        """Means over the rows: the ELBO and its terms, the ``log_likelihood``, and the ``gap`` between them."""
        found, x = self.elbo(X).mean(), self._rows_for(X)[1]
        found["log_likelihood"] = self.score(X)
        found["gap"] = found["log_likelihood"] - found["elbo"]
        found["active_units"] = sum(value > _ACTIVE for value in _units(self._net, x, x.new_ones(len(x)))["variance"])
        return found

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """The names of the columns of ``transform``."""
        return np.array([f"z{k}" for k in range(self.n_latent_)], dtype=object)

    def transform(self, X: Any) -> Any:
        """Each row's code: the mean of its guide, or for a row with gaps the mean by importance sampling."""
        table, _, x = self._read(X)
        return table.beside(self._codes(x).numpy(), list(self.get_feature_names_out()))

    def inverse_transform(self, Z: Any, probabilities: bool = False) -> Any:
        """The expected row for each code, with categories at their mode.

        With ``probabilities``, a float array in which each binary cell is the probability of its second value.
        """
        table, z = self._read_codes(Z, list(self.get_feature_names_out()))
        if probabilities:
            return (
                self._expected(z, False).numpy().reshape(len(z), *self.schema_.row_shape or [len(self.schema_.columns)])
            )
        return self._decoded(self._expected(z, True), table)
