"""The trainer, on a small RBM."""

import numpy as np
import pytest
import torch
from sklearn.exceptions import ConvergenceWarning

import ppl_models as ppl
from ppl_models.inference.epochs import Epochs
from ppl_models.inference.runtime import clock

X = (ppl.datasets.load_digits().iloc[:300, 18:30] > 7).to_numpy()


@pytest.fixture(autouse=True)
def judge_every_epoch(monkeypatch):
    monkeypatch.setattr("ppl_models.models.energy.contrast.Contrastive.annealing_steps", 5)


def new(**options):
    return ppl.RBM(3, **{"max_iter": 12, "tol": 0, "random_state": 0} | options)


def interrupt_after(monkeypatch, epochs):
    epoch = Epochs._epoch

    def until_interrupted(self):
        if len(self.at.history) == epochs:
            monkeypatch.setattr(Epochs, "_epoch", epoch)
            raise KeyboardInterrupt
        epoch(self)

    monkeypatch.setattr(Epochs, "_epoch", until_interrupted)


def test_the_best_epoch_is_kept():
    model = new(max_iter=150, learning_rate=0.1).fit(X[:20], X_val=X[100:])
    assert model.best_epoch_ == model.history_.argmax() + 1 < 100
    assert model.score(X[100:]) == pytest.approx(model.history_.max(), abs=1e-4)


def test_a_plateau_stops_the_fit():
    model = new(tol=0.01, max_iter=2000).fit(X)
    assert model.converged_
    assert model.n_iter_ < 500


def test_an_interrupted_fit_is_usable_and_resumes_where_it_stopped(monkeypatch, tmp_path):
    whole = new().fit(X)
    interrupt_after(monkeypatch, 5)
    with pytest.warns(ConvergenceWarning, match="interrupted"):
        model = new(checkpoint=tmp_path / "fit").fit(X)
    assert (model.n_iter_, model.converged_) == (5, False)
    assert ppl.Bernoulli().fit(X).score(X) - 0.1 < model.score(X) < whole.score(X)
    resumed = new(checkpoint=tmp_path / "fit", random_state=None).fit(X)
    np.testing.assert_array_equal(resumed.components_, whole.components_)
    np.testing.assert_array_equal(resumed.history_, whole.history_)


def test_a_checkpoint_is_never_written_over_something_else(tmp_path):
    new(checkpoint=(path := tmp_path / "fit")).fit(X).save(tmp_path / "model.ppl")
    (tmp_path / "notes").write_text("mine")
    before = {file: file.read_bytes() for file in tmp_path.iterdir()}
    for model, rows in [
        (new(checkpoint=path), X[1:]),
        (new(checkpoint=path, batch_size=7), X),
        *((new(checkpoint=tmp_path / name), X) for name in ("notes", "model.ppl")),
    ]:
        with pytest.raises(ValueError, match=r"not a (checkpoint|model)"):
            model.fit(rows)
    assert before == {file: file.read_bytes() for file in tmp_path.iterdir()}
    with pytest.raises(ValueError, match="training checkpoint"):
        ppl.load(path)


def test_the_time_limit(monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr("ppl_models.inference.epochs.clock", lambda: clock() + next(ticks))
    with pytest.warns(ConvergenceWarning, match="time_limit"):
        model = new(time_limit=200, max_iter=2000, tol=1e-9).fit(X)
    assert 2 < model.n_iter_ < 20


def test_a_checkpoint_knows_the_users_network(tmp_path):
    def fit(activation):
        network = torch.nn.Sequential(torch.nn.Linear(11, 4), activation, torch.nn.Linear(4, 1))
        ppl.ConditionalDensity(network=network, max_iter=1, tol=0, checkpoint=tmp_path / "fit").fit(X[:, 1:], X[:, 0])

    fit(torch.nn.ReLU()), fit(torch.nn.ReLU())
    with pytest.raises(ValueError, match="not a checkpoint of this fit"):
        fit(torch.nn.Tanh())


def test_training_rows_never_calibrate_anomalies(tmp_path):
    new(validation_fraction=0).fit(X).save(tmp_path / "model.ppl")
    with pytest.raises(ValueError, match="rows that the fit did not see"):
        ppl.load(tmp_path / "model.ppl").anomaly_pvalues(X)


def test_the_time_limit_holds_for_a_converged_checkpoint(tmp_path):
    X = np.random.default_rng(0).integers(2, size=(60, 3))
    model = ppl.FVSBN(checkpoint=tmp_path / "kept", tol=1.0, random_state=0).fit(X)
    epochs = model.n_iter_
    with pytest.warns(ConvergenceWarning, match="time_limit"):
        assert model.set_params(tol=0, max_iter=epochs + 50, time_limit=1e-6).fit(X).n_iter_ == epochs + 1
