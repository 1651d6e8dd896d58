"""Fitting, saving and sampling the posterior of a user's model."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params
from ppl_models.estimator import anomaly, checks
from ppl_models.estimator.fitting import Given, Learned
from ppl_models.estimator.posterior import check_size
from ppl_models.estimator.saving import Estimator, group
from ppl_models.inference.export import Variable
from ppl_models.inference.family import Draws, Settings
from ppl_models.inference.sampling import Request
from ppl_models.inference.svi import is_autoguide_class
from ppl_models.inference.user_code import UserCode
from ppl_models.io.columns import Column
from ppl_models.io.schema import Schema, encode
from ppl_models.io.tables import Table, as_flat_table
from ppl_models.kernels.rows import Rows
from ppl_models.models.user import inputs
from ppl_models.models.user.analysis import analyse
from ppl_models.models.user.family import UserStory
from ppl_models.models.user.fitting import fit_story
from ppl_models.models.user.sampling import sample_story
from ppl_models.models.user.structure import Structure

_MOST_FOR_NUTS = 5000  # sampled numbers; beyond, the default posterior is the guide's
_MOST_PARTICLE_ROWS = 2**15  # draws times rows, for a log-likelihood that needs importance sampling


@dataclass(eq=False, repr=False)
class UserEstimator(Estimator):
    _kinds = inputs.KINDS
    _methods = (None, "em", "svi")
    _samplers = ("nuts", "svi")
    _uses_y = True

    model: Any = None
    guide: Any = None
    _: KW_ONLY
    method: Any = None
    max_iter: int = 20_000
    batch_size: int = 256
    learning_rate: float | None = None
    n_particles: int = 500

    @property
    def _story(self) -> UserStory:
        self._check_fitted()
        assert isinstance(self.family_, UserStory)
        return self.family_

    def _table(self, X: Any) -> Table:
        return as_flat_table(X)

    def _detect(self, given: Given) -> Schema:
        return inputs.detect(given.table, self.column_types, given.weights)

    def _learn(
        self, given: Given, schema: Schema, x: Tensor, settings: Settings, rng: np.random.Generator
    ) -> tuple[Learned, Rows]:
        if not callable(self.model):
            raise ValueError(f"model must be a Pyro function or module, got {self.model!r}.")
        if self.learning_rate is not None and not self.learning_rate > 0:
            raise ValueError(f"learning_rate must be positive, got {self.learning_rate!r}.")
        tables, schemas = [given.table], [schema]
        if given.y is not None:
            tables, schemas = [given.table, given.y], [schema, inputs.detect(given.y, None, given.weights)]
            x = torch.cat([x, encode(given.y, schemas[1].locate(given.y, "y"))], 1)
        rows = given.rows(x).to(checks.usable_device(self.device))
        guide = None if is_autoguide_class(self.guide) else self.guide
        structure = analyse(self.model, inputs.candidates(tables, schemas, x), rows.x, guide)
        structure.fixed_rows |= is_autoguide_class(self.guide) and bool(structure.named("local"))
        rows = inputs.unweighted(rows) if structure.fixed_rows or (structure.named("local") and guide is None) else rows
        structure.n_rows = rows.n
        story, fit = self._fit_rows(structure, schemas, rows, settings, rng)
        attributes = {"structure": structure.to_json(), "y": [one.to_json() for one in schemas[1:]]}
        return Learned(story, fit, attributes), rows

    def _build(self, structure: Structure, schemas: Sequence[Schema]) -> UserStory:
        code = (
            UserCode(self.model)
            if self.guide is None or is_autoguide_class(self.guide)
            else UserCode(self.model, self.guide)
        )
        if is_autoguide_class(self.guide):
            code.functions += (self.guide(inputs.without_sites(code.functions[0], structure.named("discrete"))),)
        device = checks.usable_device(self.device)
        for module in code.modules:
            module.to(device)
        names = [column.name for column in inputs.all_columns(schemas)]
        return UserStory(code, structure, names, checks.whole_number(self.n_particles, "n_particles", 2), device)

    def _fit_rows(
        self, structure: Structure, schemas: Sequence[Schema], rows: Rows, settings: Settings, rng: np.random.Generator
    ) -> tuple:
        local = structure.named("local")
        if self.method == "em" and local:
            raise ValueError(
                f"method='em' cannot integrate out the continuous local site {local[0]!r}. Use method='svi'."
            )
        self._build(structure, schemas).check_gaps(rows.x)
        method = self.method or ("svi" if local or self.guide is not None else "em")
        return fit_story(lambda: self._build(structure, schemas), method, rows, settings, rng, self.learning_rate)

    @property
    def _schemas(self) -> list[Schema]:
        return [self.schema_, *map(Schema.from_json, self._attributes["y"])]

    @property
    def _columns(self) -> Sequence[Column]:
        return inputs.all_columns(self._schemas)

    def _observe(self, X: Any, y: Any) -> Tensor:
        x, (_, *others) = self._read(X)[2], self._schemas
        if not others:
            return x
        if y is None:
            raise ValueError("This model was fitted with y, so pass y too. To predict y, call predict(X).")
        given = self._given(X, y)
        assert given.y is not None
        return torch.cat([x, encode(given.y, others[0].locate(given.y, "y"))], 1)

    def _total(self, X: Any, y: Any, sample_weight: Any) -> tuple[float, float]:
        return super()._total(X, y if self._story.structure.row_shapes[1:] else None, sample_weight)

    def _draws(self, given: Given, x: Tensor, request: Request, rng: np.random.Generator) -> Draws:
        story, structure = self._story, self._story.structure
        if not structure.named("global", "local"):
            raise ValueError(
                "This model has no continuous latent site. Give its pyro.param values priors with pyro.sample."
            )
        if story.has_locals and given.weights is not None:
            raise ValueError("Each row has latent values of its own, so repeat the rows instead of weighting them.")
        rows = given.rows(x).to(self._device)
        story.check_gaps(rows.x)
        size = sum(
            math.prod(site.shape) * (rows.n if site.kind == "local" else site.kind == "global")
            for site in structure.sites.values()
        )
        check_size(size, request)
        amortised = story.has_locals and story.guide is not None and not structure.fixed_rows
        method = request.method or ("svi" if amortised or size > _MOST_FOR_NUTS else "nuts")
        return sample_story(story, self.params_, rows, request._replace(method=method), rng)

    def _most_scored(self, n_rows: int) -> int:
        story = self._story
        sampled = story.has_locals and story.structure.named("global")
        return max(_MOST_PARTICLE_ROWS // 4, 200 * n_rows) if sampled else super()._most_scored(n_rows)

    def _cells(self, values: np.ndarray, axes: dict[str, Sequence]) -> dict[str, Variable]:
        story, out = self._story, {}
        for name, site in story.structure.sites.items():
            if site.cells[1:]:
                dim = (
                    "column"
                    if not any(other.cells[1:] for other in story.structure.sites.values() if other is not site)
                    else f"{name}_column"
                )
                out[name] = Variable(values[..., site.cells], axes | {dim: [story.names[j] for j in site.cells]})
            elif site.cells:
                out[name] = Variable(values[..., site.cells[0]], axes)
        return out

    def _refitted(self, rows: Rows, rng: np.random.Generator, afresh: bool) -> anomaly.Scorer:
        structure = self._story.structure
        if structure.fixed_rows:
            raise ValueError(
                "anomaly_pvalues refits to subsets of the rows, but this model is tied to its training rows."
            )
        story, fit = self._fit_rows(structure, self._schemas, rows, self._settings(), rng)
        return lambda x: story.log_prob(fit.params, x.to(self._device)).cpu()

    def _calibrated(self) -> anomaly.Calibration:
        if self._calibration is None and self._calibration_rows is None:
            raise ValueError("This PyroModel was saved without its calibration. Call anomaly_pvalues once before save.")
        return super()._calibrated()

    @contextmanager
    def _example(self) -> Iterator[Callable[[], Any]]:
        story = self._story
        with story.running():
            yield story.runner.bound(story.example(), {}, enumerated=False)

    def _tensors(self) -> dict[str, Params]:
        return {"code": self._story.code.state(), "approximation": self._story.approximation}

    def _saved_calibration(self) -> dict[str, Params]:
        return {} if self._calibration is None else super()._saved_calibration()  # computing it means refitting

    def _rebuild(self, schema: Schema, attributes: dict[str, Any], tensors: Params) -> UserStory:
        if not callable(self.model):
            raise ValueError("it holds a PyroModel, whose code is not saved. Call ppl.load(path, model=..., guide=...)")
        story = self._build(
            Structure.from_json(attributes["structure"]), [schema, *map(Schema.from_json, attributes["y"])]
        )
        story.code.load_state(group(tensors, "code"))
        story.approximation = group(tensors, "approximation")
        with story.running():
            found = story.runner.sites(story.example(), group(tensors, "params"))
        unknown = story.model_parameters({}).keys() - story.code.values.keys()
        if differing := sorted(unknown | (story.structure.sites.keys() - found.keys())):
            raise ValueError(f"the model that was passed differs from the saved one at {differing[:5]}")
        for name, value in group(tensors, "params").items():
            site = story.structure.sites.get(name)
            if site and site.kind == "global" and not (value.is_floating_point() and list(value.shape) == site.shape):
                raise ValueError(f"its value of {name!r} is not valid")
        for module in story.code.modules:
            module.eval()
        return story
