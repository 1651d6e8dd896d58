"""Fits on another device: a GPU if there is one, and the stand-in for one in ``elsewhere.py``."""

import os
import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from zoo import CASES, EM_CASES, new

import ppl_models as ppl
from ppl_models.kernels import chunks

STANDS_IN = "PPL_MODELS_STAND_IN" in os.environ  # it changes torch for good, so it gets a process of its own
if STANDS_IN:
    from elsewhere import DEVICE
else:
    DEVICE = "cuda"
needs_a_device = pytest.mark.skipif(not (STANDS_IN or torch.cuda.is_available()), reason="needs a GPU")
needs_a_gpu = pytest.mark.skipif(STANDS_IN or not torch.cuda.is_available(), reason="needs a GPU")
NAMES = [name for name in CASES if not name.endswith("Network") and name != "Blend"]


def assert_loads_on_the_cpu(model, path, *data, tolerance=1e-7):
    model.save(path)
    copy = ppl.load(path, **{name: value for name, value in model.get_params().items() if callable(value)})
    assert all(value.device.type == torch.device(DEVICE).type for value in model.params_.values())
    assert all(value.is_cpu for value in copy.params_.values())
    np.testing.assert_allclose(copy.score_samples(*data), model.score_samples(*data), atol=tolerance)
    return copy


@needs_a_device
@pytest.mark.parametrize("name", NAMES)
def test_a_fit_on_the_device_answers_and_loads_on_the_cpu(name, tmp_path):
    X, options = CASES[name].data()[:120], {"n_init": 1, "max_iter": 2, "tol": 0}
    options |= {"n_points": 4} if name == "Warped" else {}
    model = new(name, device=DEVICE, **options).fit(X)
    model._calibration_rows = None  # cross-validating would only repeat the fit
    copy = assert_loads_on_the_cpu(model, tmp_path / "model.ppl", X[:9], tolerance=1e-7 if name in EM_CASES else 0.5)
    if name in EM_CASES:
        np.testing.assert_allclose(new(name, **options).fit(X).score_samples(X), copy.score_samples(X), atol=1e-6)
    given = X.dropna().iloc[0, :1].to_dict()
    answers = [model.sample(3), model.sample(3, given), model.impute(X[:9]), *model.impute(X[:9], 1)]
    answers += [model.transform(X[:9])] if hasattr(model, "transform") else []
    answers += [model.denoise(X[:3], 0.1)] if name != "Warped" else []
    assert not any(answer.isna().any().any() for answer in answers)
    assert model.summary().shape == copy.summary().shape


@needs_a_device
@pytest.mark.parametrize(
    "model",
    [
        ppl.PixelRNN("row"),
        ppl.PixelRNN("diagonal"),
        ppl.VAE(2, network="conv", n_importance_samples=4),
        ppl.NADE(ordering="agnostic", hidden=8),
        ppl.RBM(24, annealing_steps=5),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:The code has collapsed")
def test_images_on_the_device(model, tmp_path):
    X = np.random.default_rng(0).integers(2, size=(30, 4, 8))
    model.set_params(device=DEVICE, max_iter=1, tol=0, random_state=0).fit(X)
    assert_loads_on_the_cpu(model, tmp_path / "model.ppl", X[:2], tolerance=1.0)
    assert model.sample(2).shape == (2, 4, 8)


@needs_a_device
def test_a_conditional_density_and_calibration_on_the_device(tmp_path):
    X = ppl.datasets.load_faithful()
    model = ppl.ConditionalDensity(device=DEVICE, max_iter=1, tol=0).fit(X[["waiting"]], X["eruptions"])
    copy = assert_loads_on_the_cpu(model, tmp_path / "model.ppl", X[["waiting"]], X["eruptions"], tolerance=1e-4)
    np.testing.assert_allclose(model.predict(X[["waiting"]]), copy.predict(X[["waiting"]]), atol=1e-4)
    found = [ppl.Gaussian(device=device, random_state=0).fit(X).anomaly_pvalues(X) for device in (DEVICE, "cpu")]
    assert np.abs(found[0] - found[1]).max() < 0.05


@needs_a_gpu
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.filterwarnings("ignore")
def test_a_fit_on_a_gpu_repeats_and_can_be_checked(name):
    X = CASES[name].data()[:120]
    model, again = (new(name, device=DEVICE, n_init=1, max_iter=3, tol=0).fit(X) for _ in range(2))
    np.testing.assert_allclose(model.score_samples(X), pickle.loads(pickle.dumps(again)).score_samples(X), atol=1e-4)
    assert model.sample(5, random_state=0).equals(model.sample(5, random_state=0))
    assert model.plot(X).axes
    assert (((found := model.anomaly_pvalues(X[:9])) > 0) & (found <= 1)).all()
    if name not in ("Warped", "RBM", "EnergyModel"):  # NUTS would take minutes
        assert model.posterior(X, chains=1, draws=10, random_state=0).posterior_predictive.sizes["draw"] == 10


@needs_a_gpu
@pytest.mark.parametrize("method", ["nuts", "svi"])
@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_a_posterior_by_gradients_on_a_gpu_has_the_closed_form(method):
    model = ppl.Bernoulli(device=DEVICE).fit(X := (np.arange(100) < 30)[:, None])
    (draws,) = model.posterior(X, method, chains=1, draws=100, random_state=0).posterior.data_vars.values()
    assert float(draws.min(draws.dims[2:]).mean()) == pytest.approx(0.3, abs=0.03)


@needs_a_gpu
@pytest.mark.parametrize("name", ["GaussianMixture", "Mixture", "FactorAnalysis", "FactorMixture"])
def test_svi_on_a_gpu_agrees_with_em(name):
    X = CASES[name].data()
    found = new(name, device=DEVICE, method="svi", n_init=1, max_iter=300, tol=0).fit(X).score(X)
    assert found == pytest.approx(new(name).fit(X).score(X), abs=0.05)


@needs_a_gpu
@pytest.mark.parametrize("name", ["GaussianMixture", "Mixture", "FactorMixture"])
def test_a_gpu_with_little_memory_takes_the_rows_in_chunks(name, monkeypatch):
    monkeypatch.setattr(chunks, "_GPU_SHARE", 1e-6)
    X = CASES[name].data()
    model, plain = (new(name, device=device, n_init=1, max_iter=3, tol=0).fit(X) for device in (DEVICE, "cpu"))
    assert len(model.family_.chunks(len(X))) > 1
    np.testing.assert_allclose(model.score_samples(X), plain.score_samples(X), atol=1e-6)


@pytest.mark.skipif(STANDS_IN, reason="this is the process that it starts")
def test_all_of_this_on_the_stand_in():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", __file__]
    done = subprocess.run(command, env=os.environ | {"PPL_MODELS_STAND_IN": "1"}, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:]
    assert f"{len(NAMES) + 6} passed" in done.stdout
