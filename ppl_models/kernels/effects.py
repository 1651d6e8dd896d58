"""The free parameters of a Markov network.

Adding a function of one variable to a table and taking it from another changes nothing. So each table's logarithm is
split into *effects* of single variables, of pairs and so on, in orthogonal contrasts, and tables that hold the same
effect share it evenly. For binary variables the effects are the fields and couplings of an Ising model.
"""

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from ppl_models.kernels.factors import FactorGraph


def _contrasts(size: int) -> Tensor:
    """Orthogonal columns with a mean square of one, of which the first is constant."""
    signs = np.where(np.arange(size) == 0, 1, -1)
    return torch.from_numpy(scipy.linalg.helmert(size, full=True).T * signs * size**0.5)


class Effects:
    def __init__(self, graph: FactorGraph) -> None:
        # An effect is known by the sum of random keys for its variables' contrasts.
        keys = np.random.default_rng(0).integers(1, 2**64, graph.firsts[-1], np.uint64)
        keys[graph.firsts[:-1]] = 0
        named, self.groups = np.zeros(graph.size + 1, np.uint64), []
        for shape, scopes, entries in graph.by_shape():
            total = np.zeros((len(scopes), 1), np.uint64)
            for size, variables in zip(shape, scopes.T):
                total = (total[..., None] + keys[graph.firsts[variables, None, None] + np.arange(size)]).reshape(
                    len(scopes), -1
                )
            named[entries] = total
            self.groups.append((shape, torch.from_numpy(entries)))
        _, effect, sharers = np.unique(named, return_inverse=True, return_counts=True)
        self.effect, self.share = torch.from_numpy(effect[:-1]), torch.from_numpy(1 / sharers[effect[:-1]])
        self.size = len(sharers) - 1  # effect 0 is the constant, which Z takes away
        self.contrasts = {size: _contrasts(size) for size in np.unique(graph.sizes).tolist()}

    def _transformed(self, values: Tensor, inverse: bool) -> Tensor:
        out = torch.zeros_like(values)
        for shape, entries in self.groups:
            tables = values[..., entries]
            for size in shape:  # transform the first axis, and make it the last
                matrix = self.contrasts[size] / size if inverse else self.contrasts[size].T
                tables = (tables.unflatten(-1, (size, -1)).mT @ matrix).flatten(-2)
            out[..., entries] = tables
        return out

    def tables(self, effects: Tensor) -> Tensor:
        return self._transformed(torch.nn.functional.pad(effects, (1, 0))[..., self.effect] * self.share, False)

    def of(self, logs: Tensor) -> Tensor:
        """The inverse of ``tables``, up to a constant in the log probability."""
        return logs.new_zeros(*logs.shape[:-1], self.size + 1).index_add(
            -1, self.effect, self._transformed(logs, True)
        )[..., 1:]
