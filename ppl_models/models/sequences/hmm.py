"""The hidden Markov model."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Component, Params, as_parameter, require
from ppl_models.estimator import checks
from ppl_models.estimator.partitioned import by_partition
from ppl_models.estimator.sequential import SequenceModel, is_text
from ppl_models.inference.family import ConjugateFamily, Fit, Settings, select
from ppl_models.io.tables import Table
from ppl_models.kernels.rows import Rows
from ppl_models.kernels.sequences import SequenceRows, Sequences
from ppl_models.models.hidden_state import HiddenStateModel
from ppl_models.models.mixture import Mixture, student_tails
from ppl_models.models.sequences.hidden import HiddenChain
from ppl_models.models.states import mixed_columns

MOST_STATES = 2**11
_REVIEWED_STEPS = 2**12
_EMISSIONS = {
    "mixed": Mixture._kinds,
    "gaussian": ("real",),
    "poisson": ("count",),
    "categorical": ("categorical",),
    "bernoulli": ("binary",),
}


def _allowed(given: Any, name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    allowed = torch.ones(shape, dtype=torch.bool) if given is None else as_parameter(given, name, shape) != 0
    require(allowed.any(-1), f"{name} must allow at least one state{' after each state' * (len(shape) > 1)}.")
    return allowed.to(device)


@dataclass(eq=False, repr=False)
class HMM(SequenceModel, HiddenStateModel):
    """A hidden Markov model. ``docs/sequences.md`` lists the options.

    The story, with each state's emission as in ``Mixture``::

        startprob   ~ Dirichlet(start_concentration)
        transmat[k] ~ Dirichlet(transition_concentration[k])
        z[0]        ~ Categorical(startprob)
        z[t]        ~ Categorical(transmat[z[t - 1]])
        x[t]        ~ emission(z[t])

    >>> model = HMM.from_params([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], rates=[[1], [8]])
    >>> model.predict([0, 1, None, 0, 9, 7])
    array([0, 0, 0, 0, 1, 1])
    """

    emission: str = "mixed"
    covariance_type: str = "full"
    tails: str = "normal"
    _: KW_ONLY
    allowed_starts: Any = None
    allowed_transitions: Any = None

    means_, covariances_, probs_, rates_ = Mixture.means_, Mixture.covariances_, Mixture.probs_, Mixture.rates_
    dispersions_, df_ = Mixture.dispersions_, Mixture.df_

    @property
    def _kinds(self) -> tuple[str, ...]:
        checks.one_of(self.emission, "emission", tuple(_EMISSIONS))
        return _EMISSIONS[self.emission]

    @property
    def _hidden(self) -> HiddenChain:
        self._check_fitted()
        assert isinstance(self.family_, HiddenChain)
        return self.family_

    def _divisible(self) -> bool:
        return self.allowed_starts is None and self.allowed_transitions is None

    def _n_states(self) -> int:
        require(
            super()._n_states() <= MOST_STATES,
            f"n_components is {self.n_components:,}, and the limit is {MOST_STATES:,}.",
        )
        return super()._n_states()

    def _weak_prior(self, component: Component, rows: Rows) -> Params:
        k, steps = component.n_states, rows.by_step() if isinstance(rows, SequenceRows) else rows
        chain = {"start_concentration": (k,), "transition_concentration": (k, k)}
        return {name: steps.x.new_full(shape, 1 + 1 / k) for name, shape in chain.items()} | component.weak_prior(steps)

    def _structure(self, component: Component, prior: Params) -> HiddenChain:
        k, device = component.n_states, component.device
        starts = _allowed(self.allowed_starts, "allowed_starts", (k,), device)
        transitions = _allowed(self.allowed_transitions, "allowed_transitions", (k, k), device)
        return HiddenChain(component, prior, self.prior is None, starts, transitions)

    def _run(self, family: ConjugateFamily, rows: Rows, settings: Settings, rng: np.random.Generator) -> Fit:
        assert isinstance(family, HiddenChain)
        if family.is_restricted and rows.x.states is not None and not family.permits(rows.x):
            raise ValueError("The states in y need a start or a transition that is not allowed.")
        return super()._run(family, rows, settings, rng)

    def _review(self, family: ConjugateFamily, params: Params, rows: Rows) -> dict[str, Any]:
        assert isinstance(family, HiddenChain)
        assert isinstance(rows, SequenceRows)

        def idle(part: Any) -> Tensor:
            sums = part.summed(partial(family.expect, select(params, None)))
            return (sums["log_start"] + sums["log_transitions"].sum(1))[0] < 0.5

        suspects = idle(sample := rows.pilot().sample(_REVIEWED_STEPS, np.random.default_rng(0)))
        suspects = idle(rows) if suspects.any() and sample is not rows else suspects
        is_real = all(column.kind == "real" for column in family.component.columns)
        if is_real and sample is rows and (distinct := rows.by_step().merged()).n < family.n_states:
            suspects |= family.never_winning(params, distinct)
        return self._unused(suspects)

    @property
    def startprob_(self) -> np.ndarray:
        """The probabilities of a sequence's first state."""
        return self._parameter("startprob")

    @property
    def transmat_(self) -> np.ndarray:
        """Row k holds the probabilities of the state that follows state k."""
        return self._parameter("transmat")

    def _read_with_states(self, X: Any, y: Any) -> tuple[Table, Sequences]:
        given = self._given(X, y)
        return given.table, replace(self._read(given.table)[2], states=self._known(given.y)).to(self._device)

    def _memberships(self, x: Any) -> Tensor:
        return self._hidden.shares(self.params_, x.to(self._device), smooth=True)

    def _hues(self, x: Any) -> tuple[np.ndarray, Sequence]:
        return self._hidden.path(self.params_, x.to(self._device)).numpy(), self._state_labels()

    def _target_probabilities(self, others: Any, j: int) -> Tensor:
        steps = torch.from_numpy(np.insert(others.steps.numpy(), j, np.nan, 1))
        return (
            self._memberships(replace(others, steps=steps)) @ self._hidden.category_probabilities(self.params_, j).cpu()
        )

    @by_partition
    def filter(self, X: Any, y: Any = None) -> Any:
        """Each step's state probabilities given that step and those before it. ``y`` holds any known states."""
        table, x = self._read_with_states(X, y)
        return table.beside(self._hidden.shares(self.params_, x, smooth=False).numpy(), self._state_labels())

    @by_partition
    def predict_proba(self, X: Any, target: Any = None, *, y: Any = None) -> Any:
        """Smoothing: each step's state probabilities given its whole sequence. ``y`` holds any known states.

        With ``target``, the probabilities of that column's categories instead, given the other columns.
        """
        if target is not None:
            return super().predict_proba(X, target)
        table, x = self._read_with_states(X, y)
        return table.beside(self._memberships(x).numpy(), self._state_labels())

    @by_partition
    def predict(self, X: Any, target: Any = None, *, y: Any = None) -> Any:
        """Viterbi: the most probable path of states. With ``target``, that column's most probable category."""
        if target is not None:
            return super().predict(X, target)
        table, x = self._read_with_states(X, y)
        return table.beside(self.classes_[self._hues(x)[0]], "component")

    def sample_states(self, X: Any, n_draws: int = 1, random_state: Any = None, *, y: Any = None) -> Any:
        """Paths of states drawn from their posterior, with a row for each step and a column for each draw."""
        rng, (table, x) = self._generator(random_state), self._read_with_states(X, y)
        paths = [self._hidden.path(self.params_, x, rng) for _ in range(checks.whole_number(n_draws, "n_draws"))]
        return table.beside(self.classes_[torch.stack(paths, 1).numpy()], list(range(n_draws)))

    def inverse_transform(self, Z: Any) -> Any:
        """The expected step for each row of state probabilities, with categories at their mode."""
        is_list = isinstance(Z, list) and all(len(getattr(part, "shape", ())) == 2 for part in Z)
        return list(map(super().inverse_transform, Z)) if is_list else super().inverse_transform(Z)

    def plot_transitions(self) -> Any:
        """Draw the states as a graph. Transitions rarer than 1% are left out."""
        from ppl_models.plots.series import plot_transitions

        return plot_transitions(self.transmat_, self._state_labels())

    @classmethod
    def from_params(
        cls,
        startprob: Any,
        transmat: Any,
        means: Any = None,
        covariances: Any = None,
        probs: Any = (),
        rates: Any = None,
        *,
        dispersions: Any = None,
        df: Any = None,
        columns: Sequence | None = None,
        categories: Sequence | None = None,
        **options: Any,
    ) -> Self:
        """A model with these parameters, whose zeros a refit keeps. The emissions are as for ``Mixture.from_params``.

        For a single column, ``means``, ``covariances`` and ``rates`` may be vectors, and ``probs`` one matrix. A matrix
        of ``covariances`` holds each state's variances, unless you pass ``covariance_type="tied"``.
        """
        start, moves = as_parameter(startprob, "startprob"), as_parameter(transmat, "transmat")
        means, rates = (
            block if block is None or np.ndim(block) != 1 else np.reshape(block, (-1, 1)) for block in (means, rates)
        )
        probs = [probs] if len(probs) and np.ndim(probs[0]) == 1 else probs
        tails = student_tails(dispersions, df, options)
        if means is not None and (spread := dispersions if covariances is None else covariances) is not None:
            options.setdefault("covariance_type", {1: "spherical", 2: "diag"}.get(np.ndim(spread), "full"))
        blocks = {"gaussian": means is not None, "categorical": len(probs) > 0, "poisson": rates is not None}
        kinds = [kind for kind, is_given in blocks.items() if is_given]
        require(bool(kinds), "Pass the emissions: means and covariances, probs, or rates.")
        options = {
            "n_components": start.numel(),
            "emission": kinds[0] if len(kinds) == 1 else "mixed",
            "allowed_starts": None if start.all() else (start != 0).tolist(),
            "allowed_transitions": None if moves.all() else (moves != 0).tolist(),
            **options,
        }
        given = {
            "startprob": start,
            "transmat": moves,
            "means": means,
            "covariances": covariances,
            "probs": probs,
            "rates": rates,
            **tails,
        }
        model = cls(**options)._from(
            mixed_columns(columns, means, probs, rates, categories), columns is not None, given
        )
        model._attributes["text"] = is_text(model.schema_)
        return model
