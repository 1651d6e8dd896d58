"""SVI beyond the contract: minibatches, weights, users' guides and the variational posterior."""

import arviz
import numpy as np
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer.autoguide import AutoNormal
from scipy import stats
from zoo import CASES, fitted, new

import ppl_models as ppl

FLIPS = [1] * 14 + [0] * 6


def test_minibatches_and_weights_reach_ems_fit():
    X = CASES["GaussianMixture"].data(n=5000)
    weights = np.where(X["height"] > 180, 2.5, 1.0)
    svi = new("GaussianMixture", method="svi", batch_size=256).fit(X, sample_weight=weights)
    em = new("GaussianMixture").fit(X, sample_weight=weights)
    assert svi.score(X, sample_weight=weights) == pytest.approx(em.score(X, sample_weight=weights), abs=0.003)


def beta_guide(x=None, y=None, n=None):
    counts = pyro.param("counts", torch.tensor([3.0, 3.0]), constraint=dist.constraints.positive).double()
    pyro.sample("probs", dist.Beta(*counts).expand([1, 1]).to_event(2))


@pytest.mark.parametrize("guide", [beta_guide, AutoNormal])
def test_a_users_guide_is_trained_and_handed_back(guide):
    model = ppl.Bernoulli(
        method="svi", guide=guide, prior={"alpha": 1, "beta": 1}, tol=0, max_iter=1000, random_state=0
    )
    exact = stats.beta(15, 7)
    assert model.fit(FLIPS).probs_[0] == pytest.approx(exact.mean(), abs=0.04)
    assert not list(pyro.get_param_store().keys())
    draws = pyro.infer.Predictive(model.model_, guide=model.guide_, num_samples=400)(n=1)["probs"]
    assert (draws.mean(), draws.std()) == pytest.approx((exact.mean(), exact.std()), abs=0.035)


def test_a_guide_that_lacks_a_site_is_named():
    with pytest.raises(ValueError, match="no site 'probs'"):
        ppl.Bernoulli(method="svi", guide=lambda x: None).fit(FLIPS)


def test_the_variational_posterior_of_a_coin():
    model = ppl.Bernoulli(prior={"alpha": 2, "beta": 2}).fit(FLIPS)
    draws = model.posterior(FLIPS, "svi", random_state=0).posterior["probs"].values
    assert draws.shape == (1, 4000, 1)
    assert (draws.mean(), draws.std()) == pytest.approx((stats.beta(16, 8).mean(), stats.beta(16, 8).std()), abs=0.012)


def test_the_variational_posterior_of_a_gaussian_keeps_units_and_correlation():
    X = np.random.default_rng(0).multivariate_normal([1e4, 0], [[1e-4, 0.9], [0.9, 1e4]], 300)
    draws = ppl.Gaussian().fit(X).posterior(X, "svi", random_state=0).posterior["means"].values.reshape(-1, 2)
    assert (np.abs(draws.mean(0) - X.mean(0)) < 0.2 * stats.sem(X)).all()
    np.testing.assert_allclose(np.cov(draws.T), np.cov(X.T) / 300, rtol=0.2)


@pytest.mark.parametrize("name", ["JointTable", "LatentClass", "GaussianMixture-spherical", "Mixture"])
def test_arviz_reads_the_variational_posterior(name):
    model, X = fitted(name), CASES[name].data()
    result = model.posterior(X, "svi", chains=2, draws=300, random_state=0)
    assert result.posterior.attrs["inference_method"] == "svi"
    summary = arviz.summary(result, kind="stats", round_to=8)
    modes = np.concatenate([variable.values.ravel() for variable in model._variables(model.params_).values()])
    assert (np.abs(summary["mean"] - modes) < summary["sd"]).all()
    # The mean deviance exceeds the deviance at the mode by about the number of parameters.
    deviance = -2 * result.log_likelihood["x"].values.sum(-1).mean()
    assert deviance + 2 * model.score_samples(X).sum() == pytest.approx(model.n_parameters_, rel=0.3)
