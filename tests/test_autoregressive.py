"""FVSBN, NADE, MADE, RNADE and PixelRNN."""

import itertools
from functools import cache

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import SVI, Trace_ELBO
from scipy import stats
from sklearn.linear_model import LogisticRegression
from zoo import CATEGORIES, story_results, table

import ppl_models as ppl
from ppl_models.kernels import nade

SHUFFLED = [2, 0, 3, 5, 1, 4]  # not its own inverse
TINY = {
    "FVSBN": (ppl.FVSBN(ordering=SHUFFLED), (2, 3), 2),
    "FVSBN-window": (ppl.FVSBN(ordering=SHUFFLED, window=2), (2, 3), 3),
    "NADE": (ppl.NADE(ordering=SHUFFLED, hidden=16), (2, 3), 2),
    "NADE-window": (ppl.NADE(ordering=SHUFFLED, window=2, hidden=16), (2, 3), 3),
    "MADE": (ppl.MADE(ordering=SHUFFLED, hidden=[24, 24]), (2, 3), 3),
    "MADE-window": (ppl.MADE(ordering=SHUFFLED, window=3, hidden=[24, 24]), (2, 3), 2),
    "MADE-ensemble": (ppl.MADE(n_orderings=3, hidden=16), (2, 3), 2),
    "agnostic": (ppl.NADE(ordering="agnostic", n_orderings=3, hidden=16), (2, 3), 2),
    **{
        f"{kind}-{label}": (ppl.PixelRNN(kind, hidden=[6, 6], n_levels=levels), shape, levels)
        for kind in ("row", "diagonal")
        for label, shape, levels in [
            ("binary", (3, 3), 2),
            ("grey", (2, 3), 3),
            ("colour", (4, 1, 3), 2),
            ("planes", (2, 2, 2), 2),
        ]
    },
}


def scrambled(model, X):
    """Fitted, and then given large random weights, so that any wrong connection shows."""
    model = type(model)(**model.get_params() | {"max_iter": 1, "tol": 0, "random_state": 0}).fit(X)
    generator = torch.Generator().manual_seed(0)
    model.params_ = {
        name: 0.5 * torch.randn(value.shape, generator=generator).double() for name, value in model.params_.items()
    }
    return model


@cache
def tiny(name):
    model, shape, levels = TINY[name]
    images = np.array(list(itertools.product(range(levels), repeat=np.prod(shape)))).reshape(-1, *shape)
    model = scrambled(model, np.random.default_rng(0).permutation(images)[:64])
    return model, images.reshape(len(images), -1), np.exp(model.score_samples(images))


def matches(drawn, rows, probs):
    counts = (
        pd.DataFrame(drawn.reshape(len(drawn), -1))
        .value_counts()
        .reindex(pd.MultiIndex.from_arrays(rows.T), fill_value=0)
    )
    expected = len(drawn) * probs / probs.sum()
    common = expected > 5
    return ((counts.to_numpy() - expected)[common] ** 2 / expected[common]).sum() < stats.chi2.isf(1e-4, common.sum())


@pytest.mark.parametrize("name", TINY)
def test_probabilities_sum_to_one_and_samples_follow_them(name):
    model, rows, probs = tiny(name)
    assert probs.sum() == pytest.approx(1, abs=1e-10)
    assert matches(model.sample(20_000, random_state=0), rows, probs)


@pytest.mark.parametrize(
    "name", ["NADE-window", "MADE", "MADE-ensemble", "row-grey", "diagonal-binary", "diagonal-colour"]
)
@pytest.mark.parametrize("enumerated", [0, 4096])
def test_later_cells_inform_earlier_ones(name, enumerated, monkeypatch):
    monkeypatch.setattr("ppl_models.distributions.autoregressive._MOST_ENUMERATED", enumerated)
    model, rows, probs = tiny(name)
    monkeypatch.setattr(model.family_, "n_particles", 2**16)
    late = model.module_.orders[0, -2:].tolist()
    chosen, row = (rows[:, late] == 1).all(1), np.full((1, rows.shape[1]), np.nan)
    row[0, late] = 1
    assert model.score_samples(row)[0] == pytest.approx(np.log(probs[chosen].sum()), abs=1e-9 if enumerated else 0.08)
    drawn = model.sample(2000, dict.fromkeys(late, 1), random_state=0).reshape(2000, -1)
    np.testing.assert_allclose(drawn.mean(0), np.average(rows[chosen], 0, probs[chosen]), atol=0.08)


def test_a_completion_is_an_exact_conditional():
    model, rows, probs = tiny("diagonal-binary")
    top = (rows[:, :3] == [1, 0, 1]).all(1)
    (drawn,) = model.complete(np.tile(rows[top][0].reshape(3, 3), (8000, 1, 1)), keep=1, random_state=0)
    assert matches(drawn, rows[top], probs[top])
    assert model.score_samples([[1, 0, 1] + [np.nan] * 6])[0] == pytest.approx(np.log(probs[top].sum()))
    assert model.bits_per_dimension(rows) == pytest.approx(-np.log2(probs).mean() / 9)


@pytest.mark.parametrize("kind", ["row", "diagonal"])
def test_a_pixel_sees_only_the_past_and_the_diagonal_kind_all_of_it(kind):
    X = np.random.default_rng(0).integers(4, size=(8, 4, 9, 3))
    net = scrambled(ppl.PixelRNN(kind, hidden=[9], n_levels=4), X).module_.double()
    cells = torch.tensor(X).double().permute(1, 2, 0, 3)
    slopes = torch.autograd.functional.jacobian(
        lambda cells: net.conditionals(cells).sin().sum((2, 4)), cells, vectorize=True
    )
    sees, past = slopes.abs().sum(-2).reshape(108, 108) > 0, torch.ones(108, 108).tril(-1).bool()
    assert not (sees & ~past).any()
    assert sees.equal(past) == (kind == "diagonal")


@pytest.mark.parametrize("model", [ppl.FVSBN(), ppl.NADE(), ppl.MADE(hidden=[200, 200]), ppl.RNADE(2)], ids=repr)
@pytest.mark.parametrize("window", [None, 2])
def test_a_column_sees_just_its_window(model, window):
    X = np.random.default_rng(0).integers(2, size=(40, 6)) * (1.5 if isinstance(model, ppl.RNADE) else 1)
    net = scrambled(model.set_params(ordering=SHUFFLED, window=window), X).module_
    features = torch.randn(20, 6, dtype=net.offset.dtype)
    slopes = torch.autograd.functional.jacobian(lambda own: net.outputs(own, 0).sum(0), features).abs().sum(1)
    behind = np.argsort(SHUFFLED)[net.writes, None] - np.argsort(SHUFFLED)
    np.testing.assert_array_equal(slopes > 1e-5, (behind > 0) & (behind <= (window or 6)))


@pytest.mark.parametrize("window", [1, 2, 9])
def test_the_compiled_nade_equals_the_plain_one(window):
    layout = np.array([0, 1, 4, 5, 7]), np.array([0, 2, 3, 6, 11]), window
    x, outer = torch.randn(19, 7).double() * (torch.rand(19, 7) < 0.6), torch.randn(19, 11).double()
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(7, 5), (5,), (11, 5)]]
    fast, plain = (route(x, *leaves, layout) for route in (nade.outputs, nade.plain_outputs))
    torch.testing.assert_close(*([out, *torch.autograd.grad(out, leaves, outer)] for out in (fast, plain)))


def test_an_fvsbn_is_a_chain_of_logistic_regressions():
    X = (table(gaps=0)[["height", "width", "depth"]] > [178, -5, 10]).to_numpy()
    options = {"prior": None, "validation_fraction": 0, "batch_size": 400, "learning_rate": 0.1}
    model = ppl.FVSBN(max_iter=400, tol=0, random_state=0, **options).fit(X)
    peers = [LogisticRegression(C=np.inf).fit(X[:, :j], X[:, j]).predict_log_proba(X[:, :j]) for j in (1, 2)]
    expected = sum(logs[range(400), X[:, j].astype(int)].mean() for j, logs in enumerate(peers, 1))
    assert model.score(X) == pytest.approx(expected - stats.bernoulli(X[:, 0].mean()).entropy(), abs=1e-3)


@pytest.mark.parametrize("ordering", [None, "natural"])
def test_rows_with_gaps_are_fitted_and_filled(ordering):
    columns, complete = ["height", "width", "colour", "coin"], table(n=1000, gaps=0, seed=1)
    X = table(n=1000, gaps=0.3)[columns]
    model, peer = (
        ppl.RNADE(3, ordering=ordering, max_iter=40, tol=0, random_state=0).fit(X),
        ppl.Mixture(2, random_state=0).fit(X),
    )
    assert len(model.orderings_) == (8 if ordering is None else 1)
    assert model.score(complete) > peer.score(complete) - 0.25
    blank = complete[:200].assign(height=np.nan)
    errors = [(one.impute(blank)["height"] - complete["height"]).std() for one in (model, peer)]
    assert errors[0] < 1.15 * errors[1]
    drawn, expected = (one.sample(2000, {"width": -11.0}, random_state=0)["height"] for one in (model, peer))
    assert drawn.mean() == pytest.approx(expected.mean(), abs=2)


def test_orderless_training_estimates_the_mean_over_orderings():
    X = table()[CATEGORIES][:12]
    net = scrambled(ppl.NADE(hidden=8), table()[CATEGORIES]).module_.requires_grad_(False)
    x = torch.tensor(pd.DataFrame({c.name: c.encode(X[c.name]) for c in net.columns}).to_numpy())
    net.orders = torch.tensor(list(itertools.permutations(range(4))))
    exact = torch.stack([net.log_joint(x, member) for member in range(24)]).mean(0)
    guesses = net.guess(x.repeat(4000, 1)).reshape(4000, -1)
    assert ((guesses.mean(0) - exact).abs() <= 4.5 * guesses.std(0) / 4000**0.5 + 1e-9).all()


def test_heavy_tails_leave_rnade_finite():
    X = np.random.default_rng(0).standard_cauchy((400, 3)) ** 3
    model = ppl.RNADE(max_iter=15, tol=0, random_state=0).fit(X)
    assert np.isfinite(model.score_samples(X)).all()
    assert model.score(X) > ppl.Gaussian().fit(X).score(X)


def test_the_distribution_goes_into_a_model_of_your_own():
    X = table(gaps=0)[CATEGORIES]
    fitted = ppl.NADE(hidden=8, max_iter=1, tol=0, random_state=0).fit(X)

    def story(x):
        pyro.module("nade", fitted.module_)
        with pyro.plate("rows", len(x)):
            pyro.sample("x", ppl.Autoregressive(fitted.module_), obs=x)

    svi = SVI(story, lambda x: None, pyro.optim.Adam({"lr": 0.03}), Trace_ELBO())
    losses = [svi.step(fitted.to_tensor(X)) for _ in range(30)]
    assert losses[0] == pytest.approx(-fitted.score_samples(X).sum())
    assert losses[-1] < losses[0] - 50


def test_images_of_256_levels_are_saved_and_checked(tmp_path):
    X = ppl.datasets.load_mnist()[0][:40, 10:16, 10:15]
    model = ppl.PixelRNN("row", hidden=4, max_iter=2, tol=0, random_state=0).fit(X)
    model.save(tmp_path / "pixels.ppl")
    again = ppl.load(tmp_path / "pixels.ppl")
    np.testing.assert_array_equal(again.score_samples(X), model.score_samples(X))
    assert (again.sample(2).shape, again.sample(2).dtype) == ((2, 6, 5), np.uint8)
    with pytest.raises(ValueError, match=r"shape \(5, 6\)"):
        again.score(X.transpose(0, 2, 1))
    for rows, message in [(X / 255, "multiply them by 255"), (X.reshape(40, -1), "needs images")]:
        with pytest.raises(ValueError, match=message):
            model.fit(rows)


def test_particles_denoise_as_enumeration_does(monkeypatch):
    model, rows, _ = tiny("MADE-ensemble")
    exact = model.denoise(rows, 0.3)
    monkeypatch.setattr("ppl_models.distributions.autoregressive._MOST_ENUMERATED", 0)
    monkeypatch.setattr(model.family_, "n_particles", 4096)
    assert (model.denoise(rows, 0.3) == exact).mean() > 0.96
    assert (exact.reshape(rows.shape) != rows).mean() > 0.1


def test_an_order_agnostic_network_heeds_dropout():
    X = np.random.default_rng(0).integers(2, size=(100, 4))
    fits = [ppl.NADE(ordering="agnostic", dropout=rate, max_iter=2, tol=0, random_state=0).fit(X) for rate in (0, 0.5)]
    assert np.abs(fits[0].score_samples(X) - fits[1].score_samples(X)).max() > 1e-4
    np.testing.assert_array_equal(fits[1].score_samples(X), fits[1].score_samples(X))


@pytest.mark.parametrize(
    "model",
    [
        ppl.FVSBN(),
        ppl.MADE(hidden=8),
        ppl.RNADE(2, hidden=8),
        ppl.NADE(ordering="agnostic", hidden=8),
        ppl.PixelRNN(hidden=[4]),
    ],
    ids=repr,
)
def test_scores_and_samples_are_the_storys(model, monkeypatch):
    X = np.random.default_rng(0).integers(2, size=(40, 2, 3))
    model.set_params(max_iter=1, tol=0).fit(X)
    trace = pyro.poutine.trace(model.model_).get_trace(model.to_tensor(X))
    assert trace.log_prob_sum().item() == pytest.approx(model.score_samples(X).sum(), rel=1e-5)
    calls = story_results(model, monkeypatch)
    assert model.to_tensor(model.sample(3, random_state=0)).equal(calls[0])
