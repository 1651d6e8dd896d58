"""``compare``, ``sweep`` and ``auto_fit``."""

from functools import cache

import numba
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.impute import KNNImputer
from test_composite import assert_possible, households
from zoo import series

import ppl_models as ppl
from ppl_models.inference.runtime import time_allowed, time_left

FAITHFUL = ppl.datasets.load_faithful()


def test_leave_one_out_scores_and_their_errors_match_the_closed_form():
    x = np.random.default_rng(0).normal(size=(30, 2)) @ [[1, 0.9], [0, 0.5]]
    rests = [np.delete(x, i, 0) for i in range(30)]
    full = np.array([stats.multivariate_normal(r.mean(0), np.cov(r.T, ddof=0)).logpdf(row) for r, row in zip(rests, x)])
    diag = np.array([stats.norm(r.mean(0), r.std(0)).logpdf(row).sum() for r, row in zip(rests, x)])
    table = ppl.compare({kind: ppl.Gaussian(kind, prior=None) for kind in ("diag", "full")}, x, folds=30)
    assert table.index.tolist() == ["full", "diag"]
    expected = [diag.mean(), stats.sem(diag), (diag - full).mean(), stats.sem(diag - full)]
    np.testing.assert_allclose(table.loc["diag"].iloc[:4].astype(float), expected, rtol=1e-6)
    assert table["n_parameters"].tolist() == [5, 4]
    everything = stats.multivariate_normal(x.mean(0), np.cov(x.T, ddof=0)).logpdf(x).sum()
    assert table["bic"]["full"] == pytest.approx(-2 * everything + 5 * np.log(30))


@pytest.mark.filterwarnings("ignore:The code has collapsed")
def test_five_families_are_ranked_on_the_same_rows():
    X = (ppl.datasets.load_digits().iloc[:300, 18:24] > 7).astype(int)
    quick = {"max_iter": 3, "tol": 0}
    models = [ppl.LatentClass(2), ppl.Warped(ppl.FactorAnalysis(1)), ppl.BayesianNetwork(), ppl.NADE(**quick)]
    table = ppl.compare([*models, ppl.VAE(2, n_importance_samples=20, **quick)], X, folds=2)
    table.index = [type(model).__name__ for model in table["model"]]
    assert sorted(table.index[table["bic"].notna()]) == ["BayesianNetwork", "LatentClass"]
    assert sorted(table.index[table["score_kind"] != "exact"]) == ["VAE", "Warped"]
    assert table["log_likelihood"].between(-6 * np.log(2), 0).all()
    assert (table["fit_seconds"] > 0).all()
    assert not hasattr(models[0], "params_")


def test_a_density_is_not_ranked_against_a_mass():
    with pytest.raises(ValueError, match=r"density and a probability.*'rating'"):
        ppl.compare([ppl.GaussianMixture(5), ppl.LatentClass(2)], households(200)[["rating"]])


def test_fitted_models_are_never_scored_on_their_training_rows():
    rng = np.random.default_rng(0)
    train, test = rng.normal(size=(2, 60, 8))
    models = {k: ppl.GaussianMixture(k, random_state=0).fit(train) for k in (4, 1)}
    assert models[4].score(train) > models[1].score(train)
    assert ppl.compare(models, train).index[0] == 1
    assert ppl.compare(models, test)["log_likelihood"].to_dict() == {
        k: pytest.approx(models[k].score(test)) for k in models
    }


def test_a_rare_category_and_sequences_can_be_held_out():
    assert np.isfinite(ppl.compare([ppl.Categorical()], ["a"] * 20 + ["b"])["log_likelihood"]).all()
    sequences = [frame["colour"] for frame in series(lengths=(80,) * 8)]
    assert ppl.compare({"hmm": ppl.HMM(2), "dice": ppl.MarkovChain(0)}, sequences, folds=2).index[0] == "hmm"


def test_a_sweep_finds_two_geysers_and_draws_them():
    table = ppl.sweep(ppl.GaussianMixture(n_init=3), FAITHFUL, range(1, 5))
    assert table["bic"].idxmin() == 2
    assert table["difference"][1] < -5 * table["difference_error"][1]
    score, bic = ppl.plot_ranking(table).axes
    assert (score.get_xlabel(), bic.get_ylabel()) == ("n_components", "BIC")
    np.testing.assert_array_equal(bic.lines[0].get_ydata(), table["bic"].sort_index())


def messy(n, seed):
    X = households(n, seed)
    return X.assign(id=[f"{i:05d}" for i in range(n)], day=pd.date_range("2020-01-01", periods=n), blank=np.nan)


def hidden(X, seed=0):
    return X.mask((np.random.default_rng(seed).random(X.shape) < 0.2) & X.columns.isin(households(1).columns))


@cache
def automatic():
    ppl.auto_fit(hidden(households(100)), 0.1, progress=False)  # the kernels are compiled outside the budget
    with pytest.warns(UserWarning, match=r"'id' \(an identifier.*'day' \(a date\); 'blank' \(empty\)"):
        return ppl.auto_fit(hidden(messy(1000, 0)), 8, random_state=0, progress=False)


def test_auto_fit_leaves_out_what_is_no_variable_and_survives_a_file(tmp_path):
    model, X = automatic(), hidden(messy(60, 1))
    filled = model.impute(X)
    pd.testing.assert_frame_equal(filled.where(X.notna()), X)
    assert_possible(filled)
    assert_possible(model.sample(2000))
    model.save(tmp_path / "model.ppl")
    again = ppl.load(tmp_path / "model.ppl")
    pd.testing.assert_frame_equal(again.leaderboard_, model.leaderboard_)
    pd.testing.assert_frame_equal(again.impute(X), filled)
    np.testing.assert_array_equal(again.anomaly_pvalues(X), model.anomaly_pvalues(X))
    assert list(again.left_out_) == ["id", "day", "blank"]
    assert not again.leaderboard_.query("memorises")["weight"].any()


def test_auto_fit_imputes_its_own_rows_better_than_neighbours_do():
    names, truth = ["children", "debt", "rating", "share"], households(1000)
    gappy = hidden(messy(1000, 0))
    numbers = gappy[truth.columns[:5]].assign(income=np.log(gappy["income"]))
    peer = numbers.mean() + numbers.std() * pd.DataFrame(
        KNNImputer().fit_transform((numbers - numbers.mean()) / numbers.std()), columns=numbers.columns
    )
    ours, theirs = (
        (((rows - truth) / truth.std())[names] ** 2).sum().sum()
        for rows in (automatic().impute(gappy)[truth.columns], peer)
    )
    assert ours < 0.9 * theirs


def test_auto_fits_p_values_and_intervals_hold_on_new_rows():
    """The race depends on the clock, and may calibrate on only 400 rows: the margins are three standard errors."""
    model, fresh = automatic(), households(1500, 2)
    for rows in (fresh, gappy := hidden(fresh, 3), fresh.assign(income=np.nan)):
        assert 0.015 < (model.anomaly_pvalues(rows) < 0.05).mean() < 0.09
    gaps = gappy["income"].isna()
    draws = np.sort([copy["income"] for copy in model.impute(gappy[gaps], 19, random_state=0)], 0)
    assert 0.84 < fresh["income"][gaps].between(draws[0], draws[-1]).mean() < 0.96


def test_compiling_spends_none_of_the_budget(monkeypatch):
    now = [0.0]
    monkeypatch.setattr("ppl_models.inference.runtime.time", type("Clock", (), {"monotonic": lambda: now[0]}))
    monkeypatch.setattr("ppl_models.inference.runtime._COMPILING.seconds", 0.0)

    def slow():
        """Ten seconds pass while this is compiled."""

    @numba.extending.overload(slow)
    def _():
        now[0] += 10
        return lambda: None

    with time_allowed(5):
        numba.njit(lambda: slow())()
        now[0] += 1
        assert now[0] > 10
        assert time_left() == 4


def test_the_race_stops_when_its_time_is_up(monkeypatch):
    """The clock is one that ticks once for each look at it."""
    ticks = iter(range(10**9))
    monkeypatch.setattr("ppl_models.inference.runtime.clock", lambda: next(ticks))
    with time_allowed(5), pytest.warns(Warning, match="did not converge"):
        assert ppl.GaussianMixture(4, n_init=1).fit(FAITHFUL).n_iter_ < 8
    assert 0 < len(ppl.auto_fit(FAITHFUL, 400, progress=False).leaderboard_) < 6


@pytest.mark.parametrize(("name", "family"), [("bayesian-network", "BayesianNetwork"), ("Categorical", "Categorical")])
def test_one_family_by_name(name, family):
    X = ppl.datasets.load_election()[["vote", "party"]]
    assert type(ppl.auto_fit(X, 5, model=name, progress=False)).__name__ == family


@pytest.mark.parametrize(
    "X",
    [np.arange(6.0), np.ones((8, 2)), np.random.default_rng(0).normal(size=(6, 40)), np.array(list("abab?a"))],
    ids=["one column", "constant", "wide", "text"],
)
def test_awkward_tables(X):
    model = ppl.auto_fit(X, 1, random_state=0, progress=False)
    assert np.isfinite(model.score_samples(X)).all()
    assert model.sample(3).shape == (3, *X.shape[1:])


@pytest.mark.parametrize(
    ("X", "options", "message"),
    [
        (FAITHFUL[:3], {}, "at least 5 rows"),
        (FAITHFUL, {"time_budget": 0}, "time_budget"),
        (FAITHFUL, {"model": "forest"}, "Choose from.*Mixture"),
        (FAITHFUL, {"model": "NADE"}, "'eruptions'.*cannot take"),
        (FAITHFUL.replace(3.6, np.inf), {}, "'eruptions' holds inf"),
        (messy(50, 0)[["id", "day"]], {}, "No column is a variable"),
    ],
)
def test_bad_requests_are_named(X, options, message):
    with pytest.raises(ValueError, match=message):
        ppl.auto_fit(X, **options)
