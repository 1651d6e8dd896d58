"""PixelRNN."""

from dataclasses import KW_ONLY, dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ppl_models.components.base import Params, require
from ppl_models.components.layers import image_layout
from ppl_models.estimator import checks
from ppl_models.estimator.fitting import Given
from ppl_models.io.columns import Column
from ppl_models.io.detect import is_zeros_and_ones
from ppl_models.io.schema import Schema
from ppl_models.kernels.rows import Rows
from ppl_models.models.autoregressive.family import ChainLearner, ChainRule
from ppl_models.models.autoregressive.pixels import Pixels
from ppl_models.models.autoregressive.tables import ChainEstimator

_MOST_CELLS = 2**16


@dataclass(eq=False, repr=False)
class PixelRNN(ChainEstimator):
    """Images one pixel at a time, row by row, with LSTMs that carry what came before. See ``docs/autoregressive.md``.

    ``kind`` is ``"diagonal"`` for the Diagonal BiLSTM or ``"row"`` for the Row LSTM. The story, for colour::

        red[p]   ~ Categorical(network(pixels[:p]))
        green[p] ~ Categorical(network(pixels[:p], red[p]))
        blue[p]  ~ Categorical(network(pixels[:p], red[p], green[p]))
    """

    _kinds = ("categorical",)

    kind: str = "diagonal"
    _: KW_ONLY
    n_levels: int | None = None
    batch_size: int | None = 16
    n_particles: int = 32

    def _detect(self, given: Given) -> Schema:
        table = given.table
        image_layout(table.row_shape)
        require(self.column_types is None and not self.dropout, "PixelRNN takes neither column_types nor dropout.")
        require(table.width <= _MOST_CELLS, f"An image may have at most {_MOST_CELLS:,} values.")
        levels = 2 if is_zeros_and_ones(table) else 256
        levels = levels if self.n_levels is None else checks.whole_number(self.n_levels, "n_levels", 2)
        numbers = table.numbers(list(range(table.width)))
        require(
            levels <= 256
            and numbers is not None
            and not ((numbers < 0) | (numbers >= levels) | (numbers > np.floor(numbers))).any(),
            f"Pixels must be whole numbers from 0 to {levels - 1}, and n_levels at most 256. If yours run from 0 to 1, "
            "multiply them by 255 and round.",
        )
        states = tuple(range(levels))
        columns = tuple(Column(j, "categorical", dtype, states) for j, dtype in enumerate(table.dtypes))
        return Schema(columns, tuple(table.names), table.container, False, table.row_shape)

    def _design(self, given: Given, schema: Schema, x: Tensor) -> dict[str, Any]:
        checks.one_of(self.kind, "kind", ("row", "diagonal"))
        channels, levels = image_layout(schema.row_shape)[0], len(schema.columns[0].categories)
        design = self._chosen([24 if channels == 1 else 36] * 2)
        require(
            len(set(design["hidden"])) == 1 and design["hidden"][0] >= channels,
            "hidden must repeat one size for each layer.",
        )
        return design | {"kind": self.kind, "levels": levels, "weight_decay": 0.01}

    def _assemble(self, schema: Schema, design: dict[str, Any], prior: Params) -> ChainRule:
        family = self._chain(partial(Pixels, schema.row_shape, design, prior), schema, prior)
        family.dtype = family.dtype if len(schema.columns) <= 64 else torch.float32
        return family

    def _learner(self, family: ChainRule, rows: Rows, batch_size: int, rng: np.random.Generator) -> ChainLearner:
        learner = super()._learner(family, rows, batch_size, rng)
        learner.learning_rate = 0.005
        return learner

    def complete(self, X: Any, keep: int, n_draws: int = 1, random_state: Any = None) -> list:
        """``n_draws`` copies of the images, with all but their top ``keep`` rows drawn afresh. The draws are exact."""
        x, net = self._read(X)[2].clone(), self._neural.template
        x[:, net.orders[0, checks.whole_number(keep, "keep", 0) * net.width * net.channels :].cpu()] = torch.nan
        rng = self._generator(random_state)
        return [self.schema_.decode(self._draw_gaps(x, rng)) for _ in range(checks.whole_number(n_draws, "n_draws"))]
