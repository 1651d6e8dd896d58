"""Users' own models."""

import pickle

import arviz
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import stories
import torch
from pyro.distributions import constraints
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from pyro.nn import PyroModule, PyroSample
from scipy import special, stats
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from torch import nn

import ppl_models as ppl

FLIPS = np.array([1.0] * 16 + [0] * 4 + [np.nan])
quietly = pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")


def fit(model, X, y=None, **options):
    return ppl.PyroModel(model, **{"random_state": 0} | options).fit(X, y)


def hide(X, share):
    return np.where(np.random.default_rng(1).random(X.shape) < share, np.nan, X)


def test_a_coin_by_em_is_the_posterior_mode():
    model = fit(stories.coin, FLIPS)
    assert model.params_["fairness"] == pytest.approx(25 / 38, abs=1e-4)
    np.testing.assert_allclose(model.score_samples([1, 0, None]), np.log([25 / 38, 13 / 38, 1]), atol=1e-3)
    assert model.sample(5000, random_state=0).mean() == pytest.approx(25 / 38, abs=0.03)
    assert (model.score_kind_, model.n_parameters_, model.converged_) == ("exact", 1, True)
    assert model.impute(FLIPS)[-1] == 1


@pytest.mark.parametrize(
    "guide", [stories.coin_guide, None, AutoNormal, AutoNormal(stories.coin)], ids=["own", "built", "class", "instance"]
)
def test_a_coin_by_svi_is_the_beta_posterior(guide, tmp_path):
    fit(stories.coin, FLIPS, guide=guide, method="svi").save(tmp_path / "m")
    model, exact = ppl.load(tmp_path / "m", stories.coin, guide), stats.beta(26, 14)
    assert not list(pyro.get_param_store().keys())
    draws = Predictive(model.model_, guide=model.guide_, num_samples=600)(n=3)
    assert (draws["fairness"].mean(), draws["fairness"].std()) == pytest.approx((exact.mean(), exact.std()), abs=0.03)
    assert draws["obs"].shape == (600, 3)
    assert np.isfinite(SVI(model.model_, model.guide_, pyro.optim.Adam({}), Trace_ELBO()).step(model.to_tensor(FLIPS)))


def test_an_autoguide_survives_cloning_and_fitting():
    guide = AutoNormal(stories.coin)
    model = clone(ppl.PyroModel(stories.coin, guide, random_state=0)).fit(FLIPS)
    assert callable(guide.model) and guide.prototype_trace is None
    draws = Predictive(model.model_, guide=model.guide_, num_samples=300)(n=1)["fairness"]
    assert draws.mean() == pytest.approx(26 / 40, abs=0.03)


@pytest.fixture(scope="module")
def line():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(600, 2)), columns=["a", "b"], index=np.arange(600) + 5)
    return X, (X @ [2, -1] + 30 + 0.5 * rng.normal(size=600)).rename("outcome")


@pytest.mark.parametrize("method", ["em", "svi"])
def test_a_regression_is_least_squares(line, method):
    X, y = line
    model = fit(stories.regression, X, y, method=method)
    design = X.assign(one=1)
    expected = design @ np.linalg.lstsq(design, y)[0]
    pd.testing.assert_series_equal(model.predict(X[["b", "a"]]), expected.rename("outcome"), atol=0.04)
    sigma = float(model.params_["sigma"])
    np.testing.assert_allclose(model.score_samples(X, y), stats.norm.logpdf(y, model.predict(X), sigma), atol=1e-4)
    _, drawn = model.sample(4000, given={"a": 1, "b": 0})
    assert (drawn.mean(), drawn.std()) == pytest.approx((32, 0.5), abs=0.08)


def test_a_conditional_model_says_what_it_needs(line):
    X, y = line
    model = fit(stories.regression, X, y.mask(y.index % 3 == 0))
    assert cross_val_score(clone(model), X, y, cv=2).mean() == pytest.approx(stats.norm(0, 0.5).entropy() * -1, abs=0.1)
    for ask, message in [
        (lambda: model.sample(2), r"\['a', 'b'\].*given="),
        (lambda: model.score_samples(X), "pass y"),
        (lambda: model.predict(X.assign(a=np.nan)), r"\['a'\]"),
        (lambda: model.transform(X), "no local site"),
    ]:
        with pytest.raises(ValueError, match=message):
            ask()


def test_a_pyro_module_classifies_with_labels(line):
    class Logistic(PyroModule):
        def __init__(self):
            super().__init__()
            self.linear = PyroModule[nn.Linear](2, 1)
            self.linear.weight = PyroSample(dist.Normal(0.0, 3.0).expand([1, 2]).to_event(2))

        def forward(self, x, y=None):
            logits = self.linear(x).squeeze(-1)
            with pyro.plate("data", len(x)):
                pyro.sample("obs", dist.Bernoulli(logits=logits), obs=y)

    X, y = line
    labels, module = y.gt(31).map({True: "up", False: "down"}), Logistic()
    bias = module.linear.bias.clone()
    model = fit(module, X, labels)
    assert (model.predict(X) == labels).mean() > 0.9
    expected = special.expit(X @ model.params_["linear.weight"][0].numpy() + model.pyro_params_["linear.bias"].item())
    np.testing.assert_allclose(model.predict_proba(X)["up"], expected, atol=1e-5)
    assert torch.equal(module.linear.bias, bias)


@pytest.fixture(scope="module")
def blobs():
    rng = np.random.default_rng(0)
    return hide(rng.normal(size=(300, 2)) * [1, 2] + [4, 6] * (rng.random((300, 1)) < 0.3), 0.15)


@pytest.fixture(scope="module")
def mixture(blobs):
    return fit(stories.mixture, blobs)


def twin_of(model):
    weights, locs, scales = (model.params_[name].double() for name in ("weights", "locs", "scales"))
    return ppl.GaussianMixture.from_params(weights, locs, scales**2, covariance_type="diag")


def test_an_enumerated_mixture_equals_the_zoos(blobs, mixture):
    twin = twin_of(mixture)
    assert mixture.sites_ == {
        "weights": "global",
        "locs": "global",
        "scales": "global",
        "assignment": "discrete",
        "obs": "observed",
    }
    assert mixture.score(blobs) == pytest.approx(
        ppl.GaussianMixture(2, "diag", prior=None).fit(blobs).score(blobs), abs=1e-3
    )
    assert np.diff(mixture.history_).min() >= 0
    for verb in ("score_samples", "predict_proba", "predict", "transform", "impute"):
        np.testing.assert_allclose(getattr(mixture, verb)(blobs), getattr(twin, verb)(blobs), atol=1e-4)
    np.testing.assert_allclose(mixture.score_samples(blobs[:1]), twin.score_samples(blobs[:1]), atol=1e-4)
    for given in (None, {0: 2.2}):
        ours, theirs = (model.sample(3000, given, random_state=0) for model in (mixture, twin))
        assert stats.ks_2samp(ours[:, 1], theirs[:, 1]).pvalue > 1e-3
    assert not np.isin(mixture.sample(300), blobs).any()
    assert mixture.n_parameters_ == twin.n_parameters_


def test_an_enumerated_mixture_by_svi_on_minibatches(blobs, mixture):
    model = fit(stories.mixture, blobs, method="svi", batch_size=100, n_init=2)
    assert model.score(blobs) == pytest.approx(mixture.score(blobs), abs=0.01)
    assert np.isfinite(TraceEnum_ELBO(max_plate_nesting=1).loss(model.model_, model.guide_, model.to_tensor(blobs)))


def test_figures_anomalies_and_pickling(blobs, mixture):
    assert {"weights", "assignment", "components", "data"} <= {
        text.get_text() for text in mixture.graph().axes[0].texts
    }
    assert len(mixture.plot(blobs).axes) == 3
    assert mixture.summary().loc[("locs", "1, 0"), "value"] == mixture.params_["locs"][1, 0]
    np.testing.assert_array_equal(
        pickle.loads(pickle.dumps(mixture)).score_samples(blobs), mixture.score_samples(blobs)
    )
    ordinary, odd = fit(stories.coin, [1] * 190 + [0] * 10).anomaly_pvalues([1, 0])
    assert (ordinary, odd) == pytest.approx((1, 0.05), abs=0.02)


@quietly
def test_a_users_mixture_is_aligned_before_r_hat(blobs, mixture):
    result = mixture.posterior(blobs, chains=3, draws=100, random_state=1)
    assert arviz.rhat(result)["locs"].max() < 1.1
    np.testing.assert_allclose(result.posterior["locs"].mean(["chain", "draw"]), mixture.params_["locs"], atol=0.1)
    assert result.posterior["locs"].dims[2] == "components"
    draw = {name: torch.tensor(value.values[1, 7]) for name, value in result.posterior.data_vars.items()}
    expected = ppl.GaussianMixture.from_params(
        draw["weights"], draw["locs"], draw["scales"] ** 2, covariance_type="diag"
    )
    np.testing.assert_allclose(result.log_likelihood["obs"][1, 7], expected.score_samples(blobs), atol=1e-4)


def test_eight_schools_by_nuts_equals_quadrature():
    sigma, y = stories.SCHOOL_ERRORS, stories.SCHOOL_EFFECTS
    model = fit(stories.eight_schools, sigma, y)
    assert model.score_kind_ == "estimate"
    mu, tau = (float(model.params_[name]) for name in ("mu", "tau"))
    np.testing.assert_allclose(model.score_samples(sigma, y), stats.norm.logpdf(y, mu, np.hypot(sigma, tau)), atol=0.01)
    with pytest.warns(ppl.PosteriorWarning, match="more draws"):
        result = model.posterior(sigma, y=y, chains=2, draws=150, random_state=0, target_accept=0.9)
    mus, taus = np.meshgrid(np.linspace(-20, 30, 200), np.linspace(0.05, 60, 600))
    mass = stats.norm.pdf(y, mus[..., None], np.hypot(sigma.numpy(), taus[..., None])).prod(-1)
    mass *= stats.norm.pdf(mus, 0, 5) * stats.halfcauchy.pdf(taus, 0, 5)
    for name, grid in [("mu", mus), ("tau", taus)]:
        assert abs(result.posterior[name].mean() - np.average(grid, weights=mass)) < 4 * arviz.mcse(result)[name]
    assert result.posterior["theta"].shape == (2, 150, 8)
    mu, tau = (result.posterior[name].values[..., None] for name in ("mu", "tau"))
    errors = result.log_likelihood["obs"].values - stats.norm.logpdf(y, mu, np.hypot(sigma.numpy(), tau))
    assert np.abs(errors).mean() < 0.03


@pytest.mark.parametrize("size", [8, None], ids=["a fixed plate", "a plate that follows the data"])
def test_local_sites_are_integrated_out_of_a_draw_in_a_few_runs(size):
    runs, y = [], torch.linspace(-3, 3, 8)

    def story(y):
        runs.append(None)
        mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
        with pyro.plate("rows", size or len(y)):
            pyro.sample("y", dist.Normal(pyro.sample("z", dist.Normal(mu, 1.0)), 1.0), obs=y)

    model, mus = fit(story, y, max_iter=5, tol=0), torch.linspace(-1, 1, 50)
    runs.clear()
    found = model.family_.log_likelihoods({"mu": mus}, y[:, None].double(), torch.arange(8))
    assert np.abs(found.numpy() - stats.norm.logpdf(y, mus[:, None], 2**0.5)).mean() < 0.04
    assert len(runs) < 400 + 10 * len(mus)  # and not one for each of a draw's particles


@pytest.fixture(scope="module")
def planar():
    rng = np.random.default_rng(0)
    return rng.normal(size=(600, 2)) @ [[2, 1, 0, -1], [0, 1, 2, 1]] + 0.6 * rng.normal(size=(600, 4))


@pytest.fixture(scope="module")
def vae(planar):
    torch.manual_seed(0)
    module = stories.VAE()
    return module, fit(
        module.model, hide(planar, 0.02).reshape(-1, 2, 2), guide=module.guide, learning_rate=0.02, n_particles=2000
    )


def test_a_linear_vae_matches_its_gaussian(planar, vae):
    model, X = vae[1], hide(planar[:40], 0.25)
    layer, noise = model.module_.decoder[0], model.pyro_params_["noise"].item()
    loadings, mean = layer.weight.detach().double().numpy(), layer.bias.detach().numpy()
    covariance = loadings @ loadings.T + noise**2 * np.eye(4)
    twin, images = ppl.Gaussian.from_params(mean, covariance), X.reshape(-1, 2, 2)
    assert twin.score(planar) > ppl.Gaussian().fit(planar).score(planar) - 0.03
    scores = model.score_samples(images)
    np.testing.assert_allclose(scores, twin.score_samples(X), atol=0.05)
    np.testing.assert_allclose(model.score_samples(images[7:20]), scores[7:20], atol=1e-4)
    np.testing.assert_allclose(model.impute(images).reshape(-1, 4), twin.impute(X), atol=0.1)
    codes = (twin.impute(X) - mean) @ np.linalg.solve(covariance, loadings)
    np.testing.assert_allclose(model.transform(images), codes, atol=0.05)
    np.testing.assert_allclose(model.inverse_transform(codes).reshape(-1, 4), codes @ loadings.T + mean, atol=1e-4)
    np.testing.assert_allclose(np.cov(model.sample(20_000).reshape(-1, 4).T), covariance, atol=0.25)
    drawn = model.impute(np.tile([[3.0, np.nan], [np.nan, 0]], (300, 1, 1)), n_draws=1)[0].reshape(-1, 4)
    assert stats.ks_2samp(drawn[:, 1], twin.sample(3000, {0: 3, 3: 0})[:, 1]).pvalue > 1e-3


@quietly
def test_a_vae_is_saved_handed_out_and_left_alone(planar, vae, tmp_path):
    module, model = vae
    torch.manual_seed(0)
    torch.testing.assert_close(module.state_dict(), stories.VAE().state_dict())
    model.save(tmp_path / "m")
    fresh, before = stories.VAE(), model.score_samples(planar[:9])
    np.testing.assert_array_equal(ppl.load(tmp_path / "m", fresh.model, fresh.guide).score_samples(planar[:9]), before)
    for code, message in [
        (None, "ppl.load.path, model="),
        (stories.VAE(latent=3).model, "shape"),
        (stories.coin, "cannot be opened"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppl.load(tmp_path / "m", code)
    svi = SVI(model.model_, model.guide_, pyro.optim.Adam({"lr": 0.1}), Trace_ELBO())
    assert -svi.step(model.to_tensor(planar)) / 600 == pytest.approx(model.history_[-50:].mean(), abs=0.4)
    np.testing.assert_array_equal(model.score_samples(planar[:9]), before)
    codes = model.posterior(planar[:9], chains=1, draws=300).posterior["latent"].mean(["chain", "draw"])
    np.testing.assert_allclose(codes, model.transform(planar[:9]), atol=0.25)


def test_two_fits_of_one_shared_module_do_not_interfere():
    layer = nn.Linear(1, 1)

    def model(x, y):
        pyro.module("layer", layer)
        with pyro.plate("data", len(x)):
            pyro.sample("y", dist.Normal(layer(x)[:, 0], 1.0), obs=y)

    X, weight = np.linspace(-1, 1, 20)[:, None], layer.weight.clone()
    up, down = fit(model, X, 3 * X[:, 0]), fit(model, X, -X[:, 0])
    assert (up.predict([[1]])[0], down.predict([[1]])[0]) == pytest.approx((3, -1), abs=1e-3)
    assert torch.equal(layer.weight, weight)


def test_gaps_inside_a_multivariate_normal(planar):
    def model(x):
        mean = pyro.param("mean", torch.zeros(4, dtype=x.dtype))
        factor = pyro.param("factor", torch.eye(4, dtype=x.dtype), constraint=constraints.lower_cholesky)
        with pyro.plate("data", len(x), subsample_size=128) as batch:
            pyro.sample("x", dist.MultivariateNormal(mean, scale_tril=factor), obs=x[batch])

    X = hide(planar[:300], 0.2)
    ours, zoo = fit(model, X, tol=1e-9), ppl.Gaussian(prior=None, tol=1e-12).fit(X)
    np.testing.assert_allclose(ours.score_samples(X), zoo.score_samples(X), atol=1e-3)
    np.testing.assert_allclose(ours.impute(X), zoo.impute(X), atol=1e-3)
    assert stats.ks_2samp(ours.sample(2000, {0: 3})[:, 1], zoo.sample(2000, {0: 3})[:, 1]).pvalue > 1e-3
    assert ours.n_parameters_ == 14
    assert fit(model, X, method="svi").score(X) == pytest.approx(zoo.score(X), abs=0.01)


def test_nested_plates_are_a_latent_class_model():
    def model(x):
        weights = pyro.param("weights", torch.ones(2) / 2, constraint=constraints.simplex)
        probs = pyro.param("probs", lambda: torch.rand(2, 5), constraint=constraints.unit_interval)
        with pyro.plate("people", len(x), dim=-2):
            z = pyro.sample("z", dist.Categorical(weights))
            with pyro.plate("items", 5, dim=-1):
                pyro.sample("answers", dist.Bernoulli(probs[z.squeeze(-1)]), obs=x)

    rng = np.random.default_rng(0)
    X = hide((rng.random((200, 5)) < np.where(rng.random((200, 1)) < 0.4, 0.8, 0.25)).astype(float), 0.1)
    ours, zoo = fit(model, X, n_init=2), ppl.LatentClass(2, prior=None, random_state=0).fit(X)
    np.testing.assert_allclose(ours.score_samples(X), zoo.score_samples(X), atol=0.01)
    np.testing.assert_allclose(ours.predict_proba(X).max(1), zoo.predict_proba(X).max(1), atol=0.01)
    assert ours.sample(3, {0: 1}).shape == (3, 5)


def test_a_site_that_reads_an_earlier_column_is_sampled_in_order():
    def model(x):
        slope = pyro.param("slope", torch.tensor(0.0))
        with pyro.plate("data", len(x)):
            pyro.sample("a", dist.Normal(0.0, 1.0), obs=x[:, 1])
            pyro.sample("b", dist.Normal(slope * x[:, 1], 0.1), obs=x[:, 0])

    a = np.random.default_rng(0).normal(size=50)
    fitted = fit(model, np.column_stack([2 * a, a]))
    drawn = fitted.sample(500)
    assert np.polyfit(drawn[:, 1], drawn[:, 0], 1)[0] == pytest.approx(2, abs=0.05)
    assert fitted.impute([[np.nan, 3]])[0, 0] == pytest.approx(6, abs=1e-3)
    with pytest.raises(ValueError, match=r"'a' has gaps.*'b' depends"):
        fitted.score_samples([[1, np.nan]])


def no_plate(x):
    pyro.sample("x", dist.Normal(pyro.param("m", torch.zeros(3)), 1.0).to_event(1), obs=x)


def no_event(x):
    with pyro.plate("data", len(x)):
        pyro.sample("x", dist.Normal(pyro.param("m", torch.zeros(3)), 1.0), obs=x)


def broadcast(x):
    with pyro.plate("data", len(x)):
        pyro.sample("x", dist.Normal(pyro.param("m", torch.tensor(0.0)), 1.0), obs=x[:, :1])


def scaled(x):
    scale = pyro.sample("scale", dist.LogNormal(0.0, 1.0))
    with pyro.plate("data", len(x)):
        pyro.sample("x", dist.Normal(torch.zeros(3), scale).to_event(1), obs=x)


def unregistered(x, layer=nn.Linear(1, 3)):  # noqa: B008
    with pyro.plate("data", len(x)):
        pyro.sample("x", dist.Normal(layer(torch.ones(1)), 1.0).to_event(1), obs=x)


def binary(x):
    with pyro.plate("data", len(x)):
        pyro.sample("x", dist.Bernoulli(torch.full((3,), 0.5)).to_event(1), obs=x)


@pytest.mark.parametrize(
    ("model", "guide", "message"),
    [
        (no_plate, None, r"(?s)'x' has batch shape \(\).*\(40, 3\).*plate"),
        (no_event, None, r"(?s)site x.*to_event"),
        (broadcast, None, r"(?s)'x'.*\(40, 40\).*squeeze"),
        (scaled, lambda x: None, "no site 'scale'"),
        (scaled, lambda x: pyro.sample("scale", dist.Normal(5.0, 0.1)), "'scale'.*support.*LogNormal"),
        (scaled, lambda x: pyro.sample("sigma", dist.LogNormal(0.0, 1.0)), "samples 'sigma'"),
        (
            scaled,
            lambda x: pyro.sample("scale", dist.LogNormal(torch.zeros(3), 1.0).to_event(1)),
            r"(?s)disagree.*event shape \(3,\)",
        ),
        (unregistered, None, "'x' depends on a torch parameter.*pyro.module"),
        (binary, None, "(?s)'x'.*support"),
        (stories.VAE(3).model, stories.VAE(3).guide, r"(?s)after site 'latent'.*float64.*\.float\(\)"),
    ],
)
def test_the_usual_mistakes_are_explained(model, guide, message):
    with pytest.raises(ValueError, match=message):
        fit(model, torch.randn(40, 3, dtype=torch.float64), guide=guide)


def test_em_refuses_a_continuous_local_site(planar):
    with pytest.raises(ValueError, match=r"'latent'.*svi"):
        fit(stories.VAE().model, planar, method="em")
