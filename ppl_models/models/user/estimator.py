"""The estimator for a user's model."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ppl_models.components.base import Params, as_parameter
from ppl_models.estimator import checks
from ppl_models.inference.user_code import UserCode
from ppl_models.io.tables import Table
from ppl_models.models.user import inputs
from ppl_models.models.user.base import UserEstimator
from ppl_models.models.user.family import site_state, site_value
from ppl_models.models.user.handout import hand_out

_MOST_SUMMARISED = 100


class PyroModel(UserEstimator):
    """An ordinary Pyro model, with the verbs. ``docs/your-own-model.md`` has the rules and the options.

    ``model(x)``, or ``model(x, y)``, observes its rows with ``obs=`` inside a plate. Global sites are held at their
    fitted values when rows are scored or drawn. Discrete local sites are summed out exactly, and continuous ones by
    importance sampling.

    >>> import pyro, pyro.distributions as dist
    >>> def coin(x):
    ...     bias = pyro.sample("bias", dist.Beta(2.0, 2.0))
    ...     with pyro.plate("flips", len(x)):
    ...         pyro.sample("flip", dist.Bernoulli(bias), obs=x)
    >>> round(float(PyroModel(coin).fit([1, 1, 1, 0, None, 1, 1]).params_["bias"]), 3)
    0.75
    """

    @property
    def sites_(self) -> dict[str, str]:
        """Each site's role: ``"global"``, ``"local"``, ``"discrete"`` or ``"observed"``."""
        return {name: site.kind for name, site in self._story.structure.sites.items()}

    @property
    def pyro_params_(self) -> Params:
        """The fitted values of the model's ``pyro.param`` sites, those of its modules included."""
        return {name: node["value"] for name, node in self._story.model_parameters(self.params_).items()}

    def summary(self) -> pd.DataFrame:
        """The global sites and the model's ``pyro.param`` values, other than large ones such as a network's."""
        values = (self.pyro_params_ | self.params_).items()
        lines = {
            (name, ", ".join(map(str, at))): float(value[at])
            for name, value in values
            if value.numel() <= _MOST_SUMMARISED
            for at in np.ndindex(*value.shape)
        }
        return pd.DataFrame(
            {"value": list(lines.values())}, pd.MultiIndex.from_tuples(list(lines), names=["parameter", "of"])
        )

    def sample(self, n: int = 1, given: Mapping[Any, Any] | None = None, random_state: Any = None) -> Any:
        """Draw ``n`` new rows. A model fitted with ``y`` returns X and y, and needs its covariates in ``given``."""
        rng, story = self._generator(random_state), self._story
        x = story.structure.widen(self._row_of({} if given is None else given)).expand(
            checks.whole_number(n, "n", least=0), -1
        )
        drawn = story.draw_gaps(self.params_, x.to(self._device), rng).cpu() if n else x
        parts = drawn.split([len(schema.columns) for schema in self._schemas], 1)
        out = [
            inputs.reshaped(schema.decode(part), shape)
            for schema, part, shape in zip(self._schemas, parts, story.structure.row_shapes)
        ]
        return tuple(out) if out[1:] else out[0]

    def _expect(self, X: Any, features: Mapping[str, Any]) -> tuple[Table, Tensor]:
        table, _, x = self._read(X)
        found = self._story.expectations(self.params_, x.to(self._device), features)
        return table, torch.cat([value.reshape(table.n, -1) for value in found.values()], 1).cpu()

    def _state_site(self) -> str:
        structure = self._story.structure
        if not (
            names := [
                name
                for name in structure.named("discrete")
                if math.prod(structure.sites[name].shape) == 1 or structure.sites[name].event_dim
            ]
        ):
            raise ValueError("This model has no y and no discrete site with one value a row. Use transform or impute.")
        return names[0]

    def predict_proba(self, X: Any, target: Any = None) -> Any:
        """The probabilities of a categorical ``y``; else of the first discrete site; or of the column ``target``."""
        if target is not None:
            return self._predict_target_proba(X, target)
        story, (_, *others) = self._story, self._schemas
        if not others:
            table, probabilities = self._expect(X, {self._state_site(): site_state})
            return table.beside(probabilities.numpy(), list(range(probabilities.shape[1])))
        unknown = story.structure.widen(story.example()[:, : len(self.schema_.columns)])
        table, probabilities = self._expect(X, story.expected_cells(unknown))
        if len(others[0].columns) > 1 or probabilities.shape[1] == 1:
            raise ValueError("predict_proba needs y to be one Bernoulli or Categorical value a row. Use predict.")
        return table.beside(
            probabilities.numpy(), list(others[0].columns[0].categories or range(probabilities.shape[1]))
        )

    def predict(self, X: Any, target: Any = None) -> Any:
        """The mean of ``y``, or its mode if it is categorical; else the first discrete site's most probable state."""
        if target is not None:
            return self._predict_target(X, target)
        story, (_, *others) = self._story, self._schemas
        if not others:
            table, probabilities = self._expect(X, {self._state_site(): site_state})
            return table.beside(probabilities.argmax(1).numpy(), self._state_site())
        table, _, x = self._read(X)
        y = story.impute(self.params_, story.structure.widen(x).to(self._device))[:, x.shape[1] :].cpu().numpy()
        columns = others[0].columns
        if others[0].flat:
            return table.beside(columns[0].decode(y[:, 0]), columns[0].name if others[0].named else "y")
        return table.beside(
            np.column_stack([column.decode(cells) for column, cells in zip(columns, y.T)]),
            [column.name for column in columns],
        )

    def transform(self, X: Any) -> Any:
        """Each row's posterior mean of the continuous local sites or, if there are none, its states' probabilities."""
        structure = self._story.structure
        features = dict.fromkeys(structure.named("local"), site_value) or dict.fromkeys(
            structure.named("discrete"), site_state
        )
        if not features:
            raise ValueError(
                "This model has no local site, so its rows have no latent code. Use score_samples or impute."
            )
        table, codes = self._expect(X, features)
        stem = next(iter(features)) if len(features) == 1 else "code"
        return table.beside(codes.numpy(), [f"{stem}_{i}" for i in range(codes.shape[1])])

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """``fit``, then ``transform``."""
        return self.fit(X, y, sample_weight).transform(X)

    def inverse_transform(self, Z: Any) -> Any:
        """The expected row for each row of values of the continuous local sites, with categories at their mode."""
        story, structure, table = self._story, self._story.structure, self._table(Z)
        sizes = {name: math.prod(structure.sites[name].shape) for name in structure.named("local")}
        if not sizes:
            raise ValueError("This model has no continuous local site to decode. Use sample or impute.")
        codes = as_parameter(table.numbers(list(range(table.width))), "Z", (table.n, sum(sizes.values()))).to(
            self._device
        )
        story.check_gaps(blank := structure.widen(codes[:, :0]))
        with story.running():
            like = story.runner.sites(story.example(), self.params_)
            values = {
                name: code.reshape(-1, *structure.sites[name].shape).to(like[name]["value"])
                for name, code in zip(sizes, codes.split(list(sizes.values()), 1))
            }
            cells = story.write_cells(
                blank, story.runner.terms(blank, self.params_ | values, story.expected_cells(blank)).features
            )
        return inputs.reshaped(
            self.schema_.decode(cells[:, : len(self.schema_.columns)], expected=True), structure.row_shapes[0]
        )

    def to_tensor(self, X: Any) -> Tensor:
        """``X`` in the shape and dtype in which the model takes it, with NaN in the gaps."""
        x, structure = self._read(X)[2].to(self._device, copy=True), self._story.structure
        dtype = getattr(torch, structure.dtypes[0])
        return x.reshape(len(x), *structure.row_shapes[0]).to(
            dtype if dtype.is_floating_point or not x.isnan().any() else x.dtype
        )

    def _handed(self, what: str) -> Any:
        return self._once("callables", lambda: hand_out(self._story, self.params_))[what]

    @property
    def model_(self) -> Callable:
        """The fitted model: ``model_(x)`` or ``model_(x, y)`` observes, ``model_(n=10)`` simulates."""
        return self._handed("model")

    @property
    def guide_(self) -> Callable:
        """The trained guide; after ``method="em"``, a point mass at the mode."""
        return self._handed("guide")

    @property
    def module_(self) -> torch.nn.Module:
        """A fitted copy of the module that ``model`` is, or is a method of."""
        story = self._story
        if not story.code.modules:
            raise AttributeError("model is a plain function. Its fitted parameters are in pyro_params_.")
        with story.running():
            for function in story.code.functions[: 1 if story.structure.fixed_rows else 2]:
                function(*story.structure.arguments(story.example()))
            return UserCode(story.code.modules[0]).functions[0]
