"""``ConditionalDensity``."""

import pickle

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import torch
from pyro.infer import TraceEnum_ELBO
from scipy import stats
from sklearn.metrics import log_loss, mean_squared_error
from zoo import story_results, table

import ppl_models as ppl

INPUTS = ["height", "grade", "flag"]
TARGETS = {"bernoulli": "coin", "categorical": "colour", "gaussian": "width", "poisson": "visits", "mixture": "width"}
TARGETS |= {"mixed": ["colour", "visits", "depth"]}


def quick(likelihood="auto", **options):
    return ppl.ConditionalDensity(likelihood, **{"max_iter": 6, "tol": 0, "random_state": 0} | options)


def test_the_gaussian_loss_is_the_squared_error():
    X, y = table(gaps=0)[INPUTS], table(gaps=0)["width"]
    model = quick("gaussian", variance=0.5).fit(X, y)
    assert -model.score(X, y) == pytest.approx(mean_squared_error(y, model.predict(X)) + np.log(np.pi) / 2)


@pytest.mark.parametrize("likelihood", ["bernoulli", "categorical"])
def test_the_discrete_loss_is_the_cross_entropy(likelihood):
    X, y = table(gaps=0)[INPUTS], table(gaps=0)[TARGETS[likelihood]]
    model = quick(likelihood).fit(X, y)
    assert -model.score(X, y) == pytest.approx(log_loss(y, model.predict_proba(X)))
    assert model.predict(X).equals(model.predict_proba(X).idxmax(axis=1).astype(y.dtype))


@pytest.mark.parametrize(
    ("likelihood", "peer"), [("gaussian", sm.OLS), ("bernoulli", sm.Logit), ("poisson", sm.Poisson)]
)
def test_without_hidden_layers_it_is_a_generalised_linear_model(likelihood, peer):
    X, y = table(gaps=0)[INPUTS], table(gaps=0)[TARGETS[likelihood]]
    options = {"variance": "shared", "prior": None, "validation_fraction": 0, "batch_size": 400, "learning_rate": 0.1}
    model, theirs = quick(likelihood, hidden=(), max_iter=300, **options).fit(X, y), peer(y, sm.add_constant(X)).fit()
    assert model.score(X, y) == pytest.approx(theirs.llf / len(y), abs=1e-4)


@pytest.mark.parametrize("likelihood", TARGETS)
def test_the_story_the_scores_the_samples_and_the_file_agree(likelihood, tmp_path):
    X, y = table()[INPUTS], table()[TARGETS[likelihood]]
    model = quick(likelihood).fit(X, y)
    elbo, scores = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False), model.score_samples(X, y)
    assert -elbo.loss(model.model_, model.guide_, *model.to_tensor(X, y)) == pytest.approx(scores.sum())
    np.testing.assert_allclose(scores[pd.DataFrame(y).isna().all(axis=1)], 0, atol=1e-12)
    model.save(tmp_path / "model.ppl")
    for copy in (ppl.load(tmp_path / "model.ppl"), pickle.loads(pickle.dumps(model)), quick(likelihood).fit(X, y)):
        np.testing.assert_array_equal(copy.score_samples(X, y), scores)
    assert model.sample(X).index.equals(X.index)
    assert model.posterior(X, y=y, draws=2).posterior_predictive["y"].shape[:3] == (1, 8, len(X))
    assert {"y", "rows"} <= {text.get_text() for text in model.graph().axes[0].texts}
    assert "height" in {ax.get_xlabel() for ax in model.plot(X, y).axes}
    if likelihood != "mixed":
        given, is_real = {"height": 180.0, "grade": 2, "flag": None}, TARGETS[likelihood] == "width"
        values = (
            np.linspace(-40, 30, 7001) if is_real else np.arange(60) if likelihood == "poisson" else y.dropna().unique()
        )
        mass = np.exp(model.score_samples(pd.DataFrame([given] * len(values)), values)) * (0.01 if is_real else 1)
        assert mass.sum() == pytest.approx(1, abs=1e-6)
        drawn = model.sample(4000, given, random_state=0)
        for cut in np.sort(values)[[np.searchsorted(mass[np.argsort(values)].cumsum(), level) for level in (0.2, 0.6)]]:
            assert (drawn <= cut).mean() == pytest.approx(mass[np.asarray(values) <= cut].sum(), abs=0.03)
        if is_real or likelihood == "poisson":
            ends = [float(end.iloc[0]) for end in model.predict_interval(pd.DataFrame([given]), 0.8)]
            np.testing.assert_allclose(ends, values[np.searchsorted(mass.cumsum(), [0.1, 0.9])], atol=0.011)


@pytest.mark.parametrize("likelihood", TARGETS)
def test_sampling_runs_the_story(likelihood, monkeypatch):
    X = table()[INPUTS]
    model = quick(likelihood).fit(X, table()[TARGETS[likelihood]])
    calls = story_results(model, monkeypatch)
    drawn = model.sample(X, random_state=0)
    torch.testing.assert_close(model.to_tensor(X, drawn)[1], calls[0])


def test_a_default_fit_follows_a_spread_that_changes():
    rng = np.random.default_rng(0)
    x = rng.uniform(0, 3, 3000)
    y = 1e4 + np.sin(2 * x) + (sd := 0.1 + 0.3 * x) * rng.normal(size=3000)
    model = ppl.ConditionalDensity(random_state=0).fit(x[:1000], y[:1000])
    assert model.score(x[1000:], y[1000:]) > stats.norm.logpdf(y, 1e4 + np.sin(2 * x), sd)[1000:].mean() - 0.04
    low, high = model.predict_interval(x)
    for part in (x < 1, x > 2):
        assert ((low < y) & (y < high))[part].mean() == pytest.approx(0.9, abs=0.04)


def test_a_mixture_finds_both_branches():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 2, 1000)
    y = x * rng.choice([-1, 1], 1000) + 0.1 * rng.normal(size=1000)
    assert (
        quick("mixture", n_components=2, max_iter=40).fit(x, y).score(x, y)
        > -stats.norm(0, 0.1).entropy() - np.log(2) - 0.1
    )


def test_your_own_network_and_mistakes():
    X, y = table(gaps=0)[INPUTS], table(gaps=0)["coin"]
    model = quick(network=torch.nn.Linear(3, 1), learning_rate=0.05).fit(X, y)
    assert (model.predict(X) == y).mean() > 0.75
    for call, message in [
        (lambda: quick().fit(X), "requires y"),
        (lambda: quick(network=torch.nn.Linear(3, 2)).fit(X, y), "1 numbers"),
        (lambda: quick("poisson").fit(X, X["height"]), "whole numbers"),
        (lambda: model.sample(3, {"height": 1.0}), "lacks"),
        (lambda: model.predict_interval(X), "predict_proba"),
        (lambda: model.impute(X), "no model of X"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


def test_default_intervals_cover_counts_that_are_wider_than_a_poisson():
    rng = np.random.default_rng(0)
    x = rng.normal(size=1000)
    y = rng.negative_binomial(1, 1 / (1 + 3 * np.exp(0.3 * x))).clip(max=30)
    model = quick(max_iter=25).fit(x, y)
    low, high = model.predict_interval(x)
    assert model.target_schema_.kinds == {0: "count"}
    assert 0.9 < ((low <= y) & (y <= high)).mean() < 0.99
