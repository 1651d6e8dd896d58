"""The RBM and ``EnergyModel``."""

import itertools

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from scipy.special import expit, logsumexp, softmax
from sklearn.neural_network import BernoulliRBM

import ppl_models as ppl
from ppl_models.kernels.cells import Dice
from ppl_models.kernels.products import marked_product, product
from ppl_models.kernels.rows import Rows
from ppl_models.models.energy.contrast import Contrastive


def bits(n):
    return np.array(list(itertools.product([0, 1], repeat=n)))


def machine(hidden, visible, seed=0, spread=1.0):
    rng = np.random.default_rng(seed)
    return spread * rng.normal(size=(hidden, visible)), rng.normal(size=visible), rng.normal(size=hidden)


def test_the_density_sums_the_textbook_energy_over_both_layers():
    (W, b, c), V, H = machine(3, 5), bits(5), bits(3)
    logs = logsumexp(V @ W.T @ H.T + (V @ b)[:, None] + H @ c, 1)
    model, peer = ppl.RBM.from_params(W, b, c), BernoulliRBM(3)
    peer.components_, peer.intercept_visible_, peer.intercept_hidden_ = W, b, c
    np.testing.assert_allclose(model.score_samples(V), logs - logsumexp(logs))
    np.testing.assert_allclose(-model.free_energy(V), logs)
    np.testing.assert_allclose(model.transform(V), peer.transform(V))
    np.testing.assert_array_equal(model.inverse_transform(H), b + H @ W > 0)
    assert model.log_partition() == pytest.approx(logsumexp(logs))
    gappy = np.where([1, 1, 0, 0, 0], V[:1], np.nan)
    expected = softmax(logs[:8]) @ peer.transform(V[:8])
    np.testing.assert_allclose(model.transform(gappy)[0], expected, atol=0.2)


def test_a_gaussian_machine_is_a_mixture_over_its_hidden_states():
    (W, b, c), sd, H = machine(3, 2), np.array([0.5, 30.0]), bits(3)
    model, means = ppl.RBM.from_params(W, b, c, sd), b + sd * (H @ W)
    logs = H @ c + ((means**2 - b**2) / sd**2).sum(1) / 2
    mixture = ppl.GaussianMixture.from_params(softmax(logs), means, np.tile(sd**2, (8, 1)), covariance_type="diag")
    X = mixture.sample(20, random_state=0)
    X[:5, 0] = np.nan
    np.testing.assert_allclose(model.score_samples(X), mixture.score_samples(X))
    np.testing.assert_allclose(model.denoise(X, 2.0), mixture.denoise(X, 2.0))
    assert model.log_partition() == pytest.approx(logsumexp(logs) + np.log(2 * np.pi * sd.prod()))
    estimate = model.log_partition("ais")
    assert abs(estimate - model.log_partition()) < 4 * estimate.error < 0.2
    for name, value in zip(["components_", "intercept_visible_", "intercept_hidden_", "noise_sd_"], [W, b, c, sd]):
        np.testing.assert_allclose(getattr(model, name), value)


def test_annealing_finds_the_partition_function_of_twenty_units():
    model = ppl.RBM.from_params(*machine(20, 30, spread=0.5))
    estimate = model.log_partition("ais")
    assert abs(estimate - model.log_partition()) < min(0.1, 4 * estimate.error)


def test_a_large_machine_agrees_with_the_small_one_that_it_pads(tmp_path):
    W, b, c = machine(4, 24, spread=0.6)
    small, large = (
        ppl.RBM.from_params(W, b, c),
        ppl.RBM.from_params(np.pad(W, ((0, 20), (0, 0))), b, np.pad(c, (0, 20))),
    )
    X = small.sample(12, random_state=0).astype(float)
    X[:4, 4:], X[4:8, :3] = np.nan, np.nan
    assert (small.score_kind_, large.score_kind_) == ("exact", "estimate")
    np.testing.assert_allclose(large.score_samples(X), small.score_samples(X), atol=0.3)
    assert large.score_samples(X[2:3]) == pytest.approx(large.score_samples(X)[2], abs=1e-12)
    for given in (None, {0: 1, 5: 0}):
        found, expected = (model.sample(3000, given, random_state=0).mean(0) for model in (large, small))
        np.testing.assert_allclose(found, expected, atol=0.05)
    assert (large.impute(X) == small.impute(X)).mean() > 0.9
    large.save(tmp_path / "large.ppl")
    assert repr(ppl.load(tmp_path / "large.ppl").log_partition()) == repr(large.log_partition())
    with pytest.raises(ValueError, match="gradient of log Z"):
        large.posterior(X)


def test_the_fused_gradient_is_that_of_the_energy():
    X = np.random.default_rng(0).integers(2, size=(30, 7))
    model = ppl.RBM(4, n_moves=1, max_iter=1, tol=0).fit(X)
    rows, rng = Rows(model.to_tensor(X), torch.ones(30).double()), np.random.default_rng(0)
    learner = model._learner(model.family_, rows, 64, rng)
    learner.weights["visible_bias"].data[:] = torch.tensor([50.0, -50] * 3 + [50])  # holds every chain at one row
    learner.contrast(learner.data, Dice(rng))
    fused = [leaf.grad for leaf in learner.weights.values()]
    for leaf in learner.weights.values():
        leaf.grad = None
    Contrastive.contrast(learner, learner.data, Dice(rng))
    torch.testing.assert_close(fused, [leaf.grad for leaf in learner.weights.values()], atol=1e-5, rtol=1e-4)


def test_the_fast_product():
    a, b, bias = torch.randn(300, 70), torch.randn(200, 300), torch.randn(200)
    marks, shares = (torch.rand(300, 40) < 0.1).float().T, torch.randn(40)
    torch.testing.assert_close(*(marked_product(marks, a, shares, bias[:70], sparse) for sparse in (True, False)))
    torch.testing.assert_close(product(a.T, b.T, bias), a.T @ b.T + bias, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_a_default_fit_nears_the_machine_that_made_the_data(gaps):
    truth = ppl.RBM.from_params(W := 2 * machine(3, 12)[0], -W.sum(0) / 2, -W.sum(1) / 2)
    X, test = truth.sample(1500, random_state=0), truth.sample(3000, random_state=1)
    model = ppl.RBM(6, random_state=0).fit(np.where(np.random.default_rng(0).random(X.shape) < gaps, np.nan, X))
    assert model.score(test) > truth.score(test) - 0.15 > ppl.Bernoulli().fit(X).score(test) + 0.3


def test_a_gaussian_machine_ignores_units():
    X = ppl.datasets.load_faithful()
    scores = [ppl.RBM(2, max_iter=20, tol=0, random_state=0).fit(own).score(own) for own in (X, X * 1e-5 + 1)]
    assert scores[1] + 2 * np.log(1e-5) == pytest.approx(scores[0], abs=0.02)


def test_grey_levels_are_not_binary():
    with pytest.raises(ValueError, match="Threshold grey levels"):
        ppl.RBM(column_types="binary").fit(np.arange(40).reshape(10, 4))


def test_a_quadratic_energy_is_a_gaussian():
    covariance = np.array([[2.0, 1.2], [1.2, 1.0]])
    precision = torch.tensor(np.linalg.inv(covariance), dtype=torch.float32)
    model = ppl.EnergyModel.from_params(lambda x: ((x - 1) @ precision * (x - 1)).sum(1) / 2, ["a", "b"])
    exact, total = ppl.Gaussian.from_params([1, 1], covariance, columns=["a", "b"]), model.log_partition()
    assert abs(total - np.log(2 * np.pi * np.linalg.det(covariance) ** 0.5)) < 4 * total.error < 0.15
    X = pd.DataFrame({"a": [0.0, 2.0, np.nan], "b": [0.5, np.nan, 0.0]})
    np.testing.assert_allclose(model.score_samples(X), exact.score_samples(X), atol=0.3)
    np.testing.assert_allclose(model.impute(X), exact.impute(X), atol=0.3)
    np.testing.assert_allclose(model.sample(3000, random_state=0).cov(), covariance, atol=0.15)
    assert (
        stats.kstest(model.sample(1000, {"a": 3.0}, random_state=0)["b"], stats.norm(2.2, 0.28**0.5).cdf).pvalue > 1e-3
    )


def test_a_long_binary_energy_is_an_ising_chain():
    model = ppl.EnergyModel.from_params(lambda x: x.diff().abs().sum(1), 24, "binary")
    total = model.log_partition()
    assert abs(total - np.log(2) - 23 * np.log1p(np.exp(-1))) < 4 * total.error < 0.15
    assert np.abs(np.diff(model.sample(500, random_state=0))).mean() == pytest.approx(expit(-1), abs=0.02)


class Bowl(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.centre, self.log_scale = torch.nn.Parameter(torch.zeros(2)), torch.nn.Parameter(torch.zeros(2))

    def forward(self, x):
        return ((x - self.centre) / self.log_scale.exp()).square().sum(1) / 2


def test_fitting_trains_a_copy_of_the_users_module_in_any_units():
    X, bowl = np.random.default_rng(0).normal([0.01, 70], [0.05, 13], (600, 2)), Bowl()
    model = ppl.EnergyModel(bowl, max_iter=15, tol=0, random_state=0).fit(X)
    np.testing.assert_allclose((model.energy_.centre.numpy() - X.mean(0)) / X.std(0), 0, atol=0.15)
    np.testing.assert_allclose(model.energy_.log_scale.exp(), X.std(0), rtol=0.15)
    assert not bowl.centre.any()


def test_a_modules_buffers_are_saved(tmp_path):
    def random_features():
        return torch.nn.Sequential(torch.nn.Linear(4, 8).requires_grad_(False), torch.nn.Tanh(), torch.nn.Linear(8, 1))

    model = ppl.EnergyModel(random_features(), max_iter=2, tol=0).fit(X := bits(4)[[0, 3, 3, 7, 12] * 9])
    model.save(tmp_path / "energy.ppl")
    assert ppl.load(tmp_path / "energy.ppl", energy=random_features()).score(X) == model.score(X)


def test_mistakes_in_an_energy_are_named():
    loose = torch.zeros(2, requires_grad=True)
    for energy, message in [
        (lambda x: x, "one number for each"),
        (lambda x: x.float() @ loose, "nn.Module"),
        (lambda x: x.detach().sum(1), "differentiable"),
        (lambda x: x.log().sum(1), "NaN"),
        (None, "must be a function"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppl.EnergyModel.from_params(energy, 2)
