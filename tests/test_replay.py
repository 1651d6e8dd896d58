"""Training steps that a GPU records once and replays."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from zoo import table

import ppl_models as ppl
from ppl_models.inference.replay import Replay
from ppl_models.models.neural.family import NetLearner

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore:The code has collapsed")
SHORT = {"batch_size": 8, "max_iter": 4, "tol": 0, "random_state": 0}


def images(levels, *shape):
    return np.random.default_rng(0).integers(levels, size=(70, *shape))


replayable = pytest.mark.parametrize(
    ("model", "X"),
    [
        (ppl.PixelRNN("diagonal", **SHORT), images(2, 4, 8)),
        (ppl.PixelRNN("row", n_levels=4, **SHORT), images(4, 4, 5, 3)),
        (ppl.VAE(2, network="conv", objective="elbo", precision="float32", **SHORT), images(2, 8, 8)),
        (ppl.VAE(2, objective="elbo", free_bits=0.1, precision="bfloat16", **SHORT), images(2, 30)),
        (ppl.VAE(2, n_prior_components=3, dropout=0.1, column_types={"visits": "count"}, **SHORT), table(70)),
    ],
)


class Waits(TorchDispatchMode):
    """Lists the operations for which a GPU would have to report a value."""

    def __init__(self):
        super().__init__()
        self.found, self.ordering = [], torch.zeros(1)

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        name, result = function.overloadpacket, function(*arguments, **options or {})
        is_masked = name is aten.index and any(t is not None and t.dtype == torch.bool for t in arguments[1])
        reads = name in (aten._local_scalar_dense, aten.nonzero, aten.bincount, aten.masked_select)
        if is_masked or (reads and arguments[0].data_ptr() != self.ordering.data_ptr()):
            self.found.append(name)
        self.ordering = result if name is aten.randint else self.ordering  # which is drawn on the CPU
        return result


@replayable
def test_a_replayable_step_reads_no_value(model, X, monkeypatch):
    steps = []

    def watched(learner, rows, epochs, rng):
        with Waits() as waits:
            learner.loss(rows, epochs).backward()
        steps.extend([waits.found] * learner.is_replayable(epochs))
        return 0.0

    monkeypatch.setattr(NetLearner, "slopes", watched)
    model.set_params(device="cpu").fit(X[:20])
    assert steps
    assert not any(steps)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@replayable
def test_replayed_steps_train_as_plain_ones(model, X, monkeypatch):
    replayed, calls = model.set_params(device="cuda").fit(X).history_, []
    monkeypatch.setattr(Replay, "backward", lambda _, loss, rows: calls.append(loss(rows).backward()))
    np.testing.assert_allclose(replayed, model.fit(X).history_, rtol=1e-4)
    assert calls
