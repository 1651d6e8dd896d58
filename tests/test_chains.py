"""Markov chains and autoregressions, against counting, enumeration and statsmodels."""

import itertools
from collections import Counter
from copy import deepcopy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from statsmodels.tsa.api import VAR, AutoReg

import ppl_models as ppl
from ppl_models.kernels import smoothing

TEXT = (Path(__file__).parents[1] / "LICENSE").read_text().lower()


@pytest.fixture(params=["dense", "sparse"])
def storage(request, monkeypatch):
    if request.param == "sparse":
        monkeypatch.setattr(smoothing, "MOST_DENSE", 0)


@pytest.mark.parametrize("order", [0, 1, 3, 12])
def test_maximum_likelihood_is_counting(order):
    padded = "^" * order + TEXT
    grams = Counter(padded[t : t + order + 1] for t in range(len(TEXT)))
    contexts = Counter(padded[t : t + order] for t in range(len(TEXT)))
    expected = sum(n * np.log(n / contexts[gram[:-1]]) for gram, n in grams.items())
    assert ppl.MarkovChain(order, prior=None).fit(TEXT).score(TEXT) == pytest.approx(expected)


@pytest.mark.usefixtures("storage")
@pytest.mark.parametrize("homogeneous", [True, False])
@pytest.mark.parametrize("order", [0, 1, 2, 4, 7])
def test_backing_off_sums_to_one_and_gaps_are_summed_out(order, homogeneous):
    model = ppl.MarkovChain(order, homogeneous).fit(["aabab", "cab", "b", ["a", None, "b", "b", "a"], "ccaab"])
    every = ["".join(word) for word in itertools.product("abc", repeat=5)]
    mass = pd.Series(np.exp(model.score_samples(every)), every)
    assert mass.sum() == pytest.approx(1)
    assert mass.min() > 0
    for pattern in ["a..b.", "....c", ".b.a.", "ca..."]:
        gappy = [None if symbol == "." else symbol for symbol in pattern]
        matches = mass[mass.index.str.fullmatch(pattern)]
        assert np.exp(model.score([gappy])) == pytest.approx(matches.sum())
        by_step = [matches.groupby(matches.index.str[t]).sum() for t in range(5)]
        assert [shares[symbol] for shares, symbol in zip(by_step, model.impute([gappy])[0])] == pytest.approx(
            [s.max() for s in by_step]
        )
    drawn = pd.Series(model.sample(5000, length=5, random_state=0)).value_counts().reindex(every, fill_value=0)
    assert stats.binom.sf(drawn - 1, 5000, mass).min() > 1e-6


def test_backing_off_keeps_a_high_order_good_on_new_text():
    rng = np.random.default_rng(0)
    truth = ppl.MarkovChain.from_params(np.full((6, 6), 1 / 36), rng.dirichlet(np.full(6, 0.3), (6, 6)))
    train, test = truth.sample(2, length=5000, random_state=0)
    low, right, high = (ppl.MarkovChain(order).fit(train).score(test) / 5000 for order in (1, 2, 9))
    assert low + 0.3 < high < right + 0.005 < high + 0.03
    assert right == pytest.approx(truth.score(test) / 5000, abs=0.03)


def test_storage_follows_the_text_not_the_order():
    assert ppl.MarkovChain(20).fit(TEXT).n_parameters_ < 2 * len(TEXT)
    words = TEXT.split()
    model = ppl.MarkovChain(2, random_state=0).fit([words])
    assert model.score(words) == model.score(pd.Series(words))
    assert set(model.sample(30, given=["the", "software"])) <= set(words)


def test_each_position_may_have_its_own_table():
    pixels = pd.DataFrame(np.random.default_rng(0).random((200, 6)) < 0.4).add_prefix("p")
    model = ppl.MarkovChain(1, homogeneous=False, prior=None).fit(pixels)
    assert model.n_parameters_ == 2 * 6 - 1
    np.testing.assert_allclose(model.transmat_[2], pd.crosstab(pixels["p2"], pixels["p3"], normalize="index"))
    np.testing.assert_array_equal(model.score_samples(pixels.iloc[:, ::-1]), model.score_samples(pixels))
    drawn = model.sample(50, given={"p4": True})
    assert drawn["p4"].all()
    pd.testing.assert_series_equal(drawn.dtypes, pixels.dtypes)
    full = ppl.MarkovChain(5, homogeneous=False, prior=None).fit(pixels)
    assert full.n_parameters_ == 2**6 - 1
    assert full.score(pixels) == pytest.approx(ppl.JointTable(prior=None).fit(pixels).score(pixels))
    again = ppl.MarkovChain.from_params(model.startprob_, model.transmat_)
    np.testing.assert_allclose(again.score_samples(pixels.to_numpy(int)), model.score_samples(pixels))
    with pytest.raises(ValueError, match="tables for 6 positions"):
        model.score(np.ones(7, bool))


def test_gaps_that_depend_on_the_data():
    rng = np.random.default_rng(0)
    first = rng.random(4000) < 0.5
    second = np.where(first & (rng.random(4000) < 0.8), np.nan, rng.random(4000) < np.where(first, 0.9, 0.2))
    model = ppl.MarkovChain(1, prior=None).fit(np.column_stack([first, second]))
    assert (model.startprob_[1], model.transmat_[1, 1]) == pytest.approx(
        (first.mean(), np.nanmean(second[first])), abs=1e-3
    )


def test_the_stationary_distribution(monkeypatch):
    moves = np.random.default_rng(0).dirichlet(np.ones(4), 4)
    model = ppl.MarkovChain.from_params(np.eye(4)[0], moves, categories="acgt")
    shares = model.stationary_distribution()
    np.testing.assert_allclose(shares @ moves, shares)
    assert list(shares.index) == list("acgt")
    assert ppl.MarkovChain.from_params([1, 0], [[0, 1], [1, 0]]).stationary_distribution().tolist() == pytest.approx(
        [0.5, 0.5]
    )
    high = ppl.MarkovChain(5).fit(TEXT)
    drawn = pd.Series(list(high.sample(100_000, random_state=0))).value_counts(normalize=True)
    assert (high.stationary_distribution() - drawn).abs().max() < 0.005


def test_what_cannot_be_done_is_named():
    with pytest.raises(ValueError, match="'x', which is not among"):
        ppl.MarkovChain().fit("abab").score("abx")
    with pytest.raises(ValueError, match="lower order"):
        ppl.MarkovChain(4).fit(TEXT).score([[*[None] * 300, "a"]])
    with pytest.raises(ValueError, match="does not look categorical"):
        ppl.MarkovChain().fit(np.random.default_rng(0).normal(size=100))
    with pytest.raises(ValueError, match=r"pass \[X\]"):
        ppl.MarkovChain().fit(["sun", "rain"] * 20)


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
@pytest.mark.parametrize(("method", "draws"), [("gibbs", 1000), ("nuts", 400)])
def test_a_chains_posterior_is_dirichlet(method, draws):
    x = "aabaaabbbaabaaaab"
    model = ppl.MarkovChain(prior={"concentration": 2}).fit(x)
    found = model.posterior(x, method, 1, draws, random_state=0).posterior["transmat"].sel(symbol="a", next_symbol="b")
    exact = stats.beta(2 + x.count("ab"), 2 + x.count("a") - x.count("ab"))
    assert (found.mean(), found.std()) == pytest.approx((exact.mean(), exact.std()), abs=0.02)


@pytest.mark.parametrize("order", [0, 1, 4])
def test_an_autoregression_equals_statsmodels(order):
    x = ppl.datasets.load_earthquakes().to_numpy(float)
    ours, theirs = ppl.AR(order, prior=None).fit(x), AutoReg(x, order).fit()
    np.testing.assert_allclose([ours.intercept_, *ours.coef_, ours.noise_variance_], [*theirs.params, theirs.sigma2])
    np.testing.assert_allclose(
        ours.forecast(x, 30), theirs.get_prediction(107, 136).summary_frame(0.1).drop(columns="mean_se")
    )
    assert ours.score(x) - (ours.score(x[:order]) if order else 0) == pytest.approx(theirs.llf)
    np.testing.assert_allclose(ppl.AR(order).fit(x).coef_, ours.coef_, atol=1e-3)


def test_a_vector_autoregression_equals_statsmodels():
    truth = ppl.AR.from_params([1, -2], [[[0.5, 2], [0, 0.3]], [[-0.2, 0], [0.01, 0.1]]], [[9, 0.5], [0.5, 0.1]])
    X = truth.sample(3000, random_state=0)
    ours, theirs = ppl.AR(2, prior=None).fit(X), VAR(X).fit(2)
    np.testing.assert_allclose(ours.coef_, theirs.coefs, atol=1e-9)
    np.testing.assert_allclose(ours.noise_variance_, theirs.sigma_u_mle)
    np.testing.assert_allclose(truth.coef_, [[[0.5, 2], [0, 0.3]], [[-0.2, 0], [0.01, 0.1]]], atol=1e-12)
    assert 0 < ours.score(X) - truth.score(X) < 20


@pytest.mark.parametrize("case", ["walk", "trend", "growth", "constant", "tiny and far"])
def test_awkward_series(case):
    noise, t = np.random.default_rng(0).normal(size=2000), np.arange(2000)
    x = {
        "walk": noise.cumsum(),
        "trend": 50 * t + noise.cumsum(),
        "growth": 100 * 1.002**t + noise.cumsum(),
        "constant": 0 * noise + 3,
        "tiny and far": 1e-5 * (1e4 + noise),
    }[case]
    x[500:520] = np.nan
    model = ppl.AR(2).fit(x)
    assert np.isfinite(model.forecast(x, 500)).all().all()
    assert np.isfinite(model.score(x))
    if case != "constant":
        assert model.noise_variance_ == pytest.approx(
            1e-10 if case == "tiny and far" else 1, rel=0.1 + (case == "trend")
        )


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_an_autoregressions_samplers_agree_over_gaps():
    x = ppl.datasets.load_earthquakes().where(np.arange(107) % 5 > 0)
    model = ppl.AR(2).fit(x)
    gibbs, nuts = (
        model.posterior(x, method, 1, n, random_state=0).posterior for method, n in [("gibbs", 1000), ("nuts", 300)]
    )
    for name in gibbs:
        assert (abs(nuts[name].mean("draw") - gibbs[name].mean("draw")) < 0.3 * gibbs[name].std("draw")).all()
        np.testing.assert_allclose(nuts[name].std("draw"), gibbs[name].std("draw"), rtol=0.25)


@pytest.mark.usefixtures("storage")
@pytest.mark.parametrize(("order", "homogeneous"), [(0, True), (3, True), (2, False)])
def test_a_forecast_equals_the_ratio_of_scores(order, homogeneous):
    model = ppl.MarkovChain(order, homogeneous).fit(["aababcab", "cab", "ccaab"])
    for start in (["c", None, "a"], ["b", None], [None]):
        for ahead, row in model.forecast([start], 4)[0].iterrows():
            scores = model.score_samples([[*start, *[None] * (ahead - 1), symbol] for symbol in "abc"])
            np.testing.assert_allclose(row, np.exp(scores - model.score([start])))


def test_a_large_vocabulary_is_forecast_to_its_stationary_distribution():
    words = np.random.default_rng(0).zipf(1.15, 20_000).astype(str)
    model = ppl.MarkovChain(1).fit(words)
    assert len(model.categories_) ** 2 > 2**24
    np.testing.assert_allclose(model.forecast(words[:2], 30).iloc[-1], model.stationary_distribution(), atol=1e-9)
    assert model.sample(3, given="12")[0] == "12"


def test_the_positions_of_an_array_are_its_columns():
    X = np.random.default_rng(0).integers(2, size=(200, 5))
    model = ppl.MarkovChain(1, homogeneous=False).fit(X)
    assert (model.sample(300, given={2: 1}, random_state=0).mean(0) > 0.9).tolist() == [
        False,
        False,
        True,
        False,
        False,
    ]
    np.testing.assert_allclose(np.exp(model.score_samples(X[:, :1])), model.startprob_[X[:, 0]])


@pytest.mark.parametrize("prior", ["weak", None])
@pytest.mark.parametrize(
    "model",
    [ppl.MarkovChain(0), ppl.MarkovChain(2), ppl.MarkovChain(9), ppl.MarkovChain(1, False), ppl.AR(0), ppl.AR(3)],
    ids=repr,
)
def test_blocks_give_what_whole_sequences_do(model, prior, monkeypatch):
    rng = np.random.default_rng(0)
    X = [rng.integers(3, size=n).astype(float) for n in (700, 1, 2, 40, 3, 333)]
    X = [np.where(rng.random(len(one)) < 0.12, np.nan, one) for one in X]
    model.set_params(prior=prior, max_iter=3, tol=0)
    whole = deepcopy(model.fit(X, sample_weight=[1, 2, 1, 3, 1, 2]))
    scores = whole.score_samples(X)
    monkeypatch.setattr("ppl_models.kernels.sequences._BLOCK", 16)
    monkeypatch.setattr("ppl_models.kernels.sequences._MOST_WHOLE", 0)
    np.testing.assert_allclose(whole.score_samples(X), scores, atol=1e-9)
    np.testing.assert_allclose(model.fit(X, sample_weight=[1, 2, 1, 3, 1, 2]).history_, whole.history_, atol=1e-10)
    np.testing.assert_allclose(model.score_samples(X), scores, atol=1e-8)
