"""The samplers against closed forms and each other, the ArviZ object, and the diagnosis."""

import tracemalloc

import arviz
import calibration
import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from scipy import stats

import ppl_models as ppl
from ppl_models.estimator import posterior
from ppl_models.inference.export import Variable, to_arviz
from ppl_models.inference.pareto import pareto_k
from ppl_models.models.mixture import Mixed

pytestmark = pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
samplers = pytest.mark.parametrize("method", ["gibbs", "nuts"])


def sample(model, X, method=None, **options):
    options = {"chains": 2, "draws": 250 if method == "nuts" else 1500, "random_state": 0} | options
    return model.set_params(random_state=0).fit(X).posterior(X, method, **options)


def error_of_mean(draws):
    return np.reshape([arviz.mcse(one) for one in np.moveaxis(draws.reshape(*draws.shape[:2], -1), -1, 0)], -1)


def assert_moments(draws, mean, variance):
    """The first two moments agree within Monte Carlo error."""
    for values, expected in [(draws.values, mean), ((draws.values - mean) ** 2, variance)]:
        assert (np.abs(values.mean((0, 1)) - expected).ravel() < 4.5 * error_of_mean(values)).all()


@samplers
def test_beta_bernoulli(method):
    result = sample(ppl.Bernoulli(prior={"alpha": 2, "beta": 3}), [1] * 7 + [0, None], method)
    assert_moments(result.posterior["probs"], *stats.beta(9, 4).stats())
    assert stats.kstest(result.prior["probs"].values.ravel(), stats.beta(2, 3).cdf).pvalue > 1e-3


@samplers
def test_dirichlet(method):
    result, exact = sample(ppl.Categorical(prior={"concentration": 2}), list("abbbcbc"), method), [3, 6, 4]
    assert_moments(result.posterior["probs"], stats.dirichlet.mean(exact), stats.dirichlet.var(exact))
    assert result.posterior["category"].values.tolist() == ["0=a", "0=b", "0=c"]


@samplers
def test_normal_inverse_wishart(method):
    X, scatter = np.random.default_rng(0).normal(size=(12, 2)) @ [[2, 1], [0, 1]] + 5, np.array([[3, -1], [-1, 2]])
    prior = {"mean": [1, 2], "mean_precision": 0.5, "degrees_of_freedom": 5, "covariance": scatter}
    result, offset = sample(ppl.Gaussian(prior=prior), X, method), X.mean(0) - [1, 2]
    exact = stats.invwishart(17, scatter + 11 * np.cov(X.T) + 0.5 * 12 / 12.5 * np.outer(offset, offset))
    assert_moments(result.posterior["covariances"], exact.mean(), exact.var())
    assert_moments(result.posterior["means"], [1, 2] + offset * 12 / 12.5, np.diag(exact.mean()) / 12.5)


@pytest.mark.parametrize(("kind", "floor"), [("full", 0), ("full", 0.9), ("diag", 0.9)])
def test_gibbs_and_nuts_agree_on_a_mixture_with_gaps(kind, floor):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(80, 2)) + [5, 3] * (np.arange(80)[:, None] < 30)
    X[rng.random(X.shape) < 0.1] = np.nan
    model = ppl.GaussianMixture(2, kind, prior={"min_sd": floor})
    gibbs, nuts = (sample(model, X, method).posterior for method in ("gibbs", "nuts"))
    for name in gibbs.data_vars:
        a, b = gibbs[name].values, nuts[name].values
        assert (np.abs(a.mean((0, 1)) - b.mean((0, 1))).ravel() < 4.5 * np.hypot(*map(error_of_mean, (a, b)))).all()
        np.testing.assert_allclose(a.std((0, 1)), b.std((0, 1)), rtol=0.3)


def test_ranks_are_uniform():
    assert min(calibration.uniformity("gibbs", repeats=40, draws=40).values()) > 0.002


def test_weights_are_repeats():
    model = ppl.Bernoulli(prior={"alpha": 1, "beta": 1}).fit([0, 1])
    result = model.posterior([0, 1], sample_weight=[3, 9], random_state=0)
    assert_moments(result.posterior["probs"], *stats.beta(10, 4).stats())
    assert result.log_likelihood.sizes["row"] == 12


@pytest.fixture(scope="module")
def faithful():
    X = ppl.datasets.load_faithful()
    return X, sample(ppl.GaussianMixture(2), X, chains=4, draws=1000)


def test_the_default_posterior_of_a_mixture_is_sound(faithful):
    _, result = faithful
    assert arviz.summary(result, round_to=4)["r_hat"].max() <= 1.01
    assert "means[0, waiting]" in arviz.summary(result).index
    assert ppl.diagnose(result).ok


def test_arviz_compares_draws_and_stores_it(faithful, tmp_path):
    X, result = faithful
    ranking = arviz.compare({"one": sample(ppl.Gaussian(), X, chains=4, draws=1000), "two": result})
    assert ranking.index[0] == "two"
    elpd = ranking.filter(regex="^elpd(_loo)?$").iloc[0, 0]
    assert elpd == pytest.approx(-1130.26 - 11, abs=2.5)  # the maximum, less the number of parameters
    assert len(arviz.loo(result).pareto_k) == 272
    arviz.plot_trace(result, var_names=["weights"])
    arviz.plot_rank(result, var_names=["weights"])
    if hasattr(arviz, "plot_ppc"):
        arviz.plot_ppc(result, num_pp_samples=5, flatten=["row"])
    else:
        arviz.plot_ppc_dist(result, num_samples=5)
    result.to_netcdf(tmp_path / "draws.nc")
    stored = arviz.from_netcdf(tmp_path / "draws.nc")
    assert stored.posterior["means"].equals(result.posterior["means"])
    assert ppl.diagnose(stored) == ppl.diagnose(result)


def test_switched_labels_are_aligned(faithful, monkeypatch):
    align, switched = Mixed.align, []

    def switching(family, draws, *others):
        if len(draws["means"]) == 4000:
            switched.append(True)
            draws = {name: torch.cat([value[:1100], value[1100:].flip(1)]) for name, value in draws.items()}
        return align(family, draws, *others)

    monkeypatch.setattr(Mixed, "align", switching)
    X, plain = faithful
    assert sample(ppl.GaussianMixture(2), X, chains=4, draws=1000).posterior["means"].equals(plain.posterior["means"])
    assert switched


def test_different_modes_still_show():
    """Two components can share three equal clusters in two equally good ways."""
    cluster = np.random.default_rng(0).normal(size=100)
    X = np.concatenate([cluster - 12, cluster[:50], -cluster[:50], 12 - cluster])
    with pytest.warns(ppl.PosteriorWarning, match="different modes"):
        result = sample(ppl.GaussianMixture(2), X, chains=4, draws=200)
    assert arviz.rhat(result)["means"].max() > 1.3


def test_a_spare_component_is_named():
    X = np.random.default_rng(0).normal(size=(200, 3))
    assert "use fewer" in str(ppl.diagnose(sample(ppl.GaussianMixture(2), X, draws=60)))


def test_the_diagnosis_of_known_draws():
    white = np.random.default_rng(0).normal(size=(4, 500))

    def says(draws, diverging=white > 9):
        groups = {"posterior": {"a": Variable(draws, {})}, "sample_stats": {"diverging": Variable(diverging, {})}}
        return str(ppl.diagnose(to_arviz(groups, {})))

    assert "No problem" in says(white)
    assert "different modes" in says(white + np.array([[0], [0], [0], [5]]))
    assert "chains disagree" in says(white + np.linspace(0, 2, 500))
    assert "One chain" in says(white[:1], white[:1] > 9)
    assert "non-centred" in says(white, white > 3)


@pytest.mark.parametrize("shape", [0.2, 0.9])
def test_pareto_k_is_the_shape_of_the_tail(shape):
    assert pareto_k(np.log(stats.genpareto.rvs(shape, size=10**6, random_state=0))) == pytest.approx(shape, abs=0.08)


def test_memory_is_bounded_on_many_rows(monkeypatch):
    monkeypatch.setattr(posterior, "MOST_SCORED", 2**20)
    monkeypatch.setattr(posterior, "MOST_REPLICATED", 2**19)
    X = pd.Series(np.random.default_rng(0).normal(size=100_000))
    model = ppl.Gaussian().fit(X)
    model.posterior(X[:10], draws=10)
    tracemalloc.start()
    with pytest.warns(UserWarning, match="evenly spaced rows"):
        result = model.posterior(X, random_state=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80e6  # every draw of every row would take 3,200 MB
    assert result.posterior["means"].std() == pytest.approx(stats.sem(X), rel=0.1)


def test_bad_requests():
    model = ppl.Bernoulli().fit([0, 1])
    for options, message in [
        ({"method": "hmc"}, "gibbs.*nuts.*svi"),
        ({"chains": 0}, "chains"),
        ({"draws": 10**9}, "limit"),
        ({"method": "gibbs", "sample_weight": [1.5, 1]}, "whole-number"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.posterior([0, 1], **options)
    with pytest.raises(ValueError, match="needs a prior"):
        ppl.Bernoulli(prior=None).fit([0, 1]).posterior([0, 1])


def test_chains_differ_and_a_seed_repeats_them():
    state = torch.get_rng_state()
    first, second = (sample(ppl.Bernoulli(), [0, 1, 1], "nuts", draws=10).posterior["probs"].values for _ in range(2))
    np.testing.assert_array_equal(first, second)
    assert not np.isin(first[0], first[1]).any()
    assert torch.equal(state, torch.get_rng_state())


def test_stock_nuts_starts_on_a_gaussian_of_many_columns():
    model = ppl.Gaussian().fit(X := np.random.default_rng(0).normal(size=(80, 40)))
    mcmc = pyro.infer.MCMC(pyro.infer.NUTS(model.model_, max_tree_depth=1), 2, warmup_steps=0, disable_progbar=True)
    mcmc.run(model.to_tensor(X))
    assert mcmc.get_samples()["precisions"].isfinite().all()
