"""Hidden Markov models, against hmmlearn, enumeration and published figures."""

import itertools
import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from hmmlearn import hmm
from scipy import stats
from scipy.special import logsumexp
from sklearn.metrics import adjusted_rand_score

import ppl_models as ppl
from ppl_models.kernels import chain

QUAKES = ppl.datasets.load_earthquakes()


def random_pair(kind, k, rng, zeros=False):
    """The same model in hmmlearn and here."""
    start, moves = rng.dirichlet(np.ones(k)), rng.dirichlet(np.ones(k), k)
    if zeros:
        start, moves = np.eye(k)[0], 0.98 * np.eye(k) + 0.02 * np.roll(np.eye(k), 1, 1)
    if kind == "poisson":
        peer, given = hmm.PoissonHMM(k), {"rates": rng.gamma(2, 4, (k, 2))}
        peer.lambdas_ = given["rates"]
    elif kind == "categorical":
        peer, given = hmm.CategoricalHMM(k), {"probs": rng.dirichlet(np.ones(5), k)}
        peer.emissionprob_ = given["probs"]
    else:
        full = stats.wishart.rvs(4, np.eye(2) / 4, k, rng)
        spread = {"full": full, "tied": full[0], "diag": full[:, [0, 1], [0, 1]], "spherical": full[:, 0, 0]}[kind]
        peer, given = (
            hmm.GaussianHMM(k, kind),
            {"means": rng.normal(size=(k, 2)) * (9 if zeros else 1), "covariances": spread},
        )
        peer.n_features, peer.means_, peer.covars_, given["covariance_type"] = 2, given["means"], spread, kind
    peer.startprob_, peer.transmat_ = start, moves
    return peer, ppl.HMM.from_params(start, moves, **given)


@pytest.mark.parametrize("small_pieces", [False, True])
@pytest.mark.parametrize(
    ("kind", "k", "zeros"),
    [
        ("full", 3, False),
        ("tied", 2, False),
        ("diag", 9, False),
        ("spherical", 17, False),
        ("poisson", 5, False),
        ("categorical", 4, False),
        ("full", 4, True),
        ("poisson", 3, True),
    ],
)
def test_inference_equals_hmmlearns(kind, k, zeros, small_pieces, monkeypatch):
    if small_pieces:
        monkeypatch.setattr(chain, "CHUNK_CELLS", 1)
    peer, model = random_pair(kind, k, np.random.default_rng(k), zeros)
    X = [model.sample(n, random_state=n) for n in (1, 700, 5000, 2, 4600, 30)]
    np.testing.assert_allclose(model.score_samples(X), [peer.score(x) for x in X], rtol=1e-11)
    for x, smoothed, path, filtered in zip(X, model.predict_proba(X), model.predict(X), model.filter(X)):
        np.testing.assert_allclose(smoothed, peer.predict_proba(x), atol=1e-8)
        np.testing.assert_array_equal(path, peer.predict(x))
        np.testing.assert_allclose(filtered[len(x) // 2], peer.predict_proba(x[: len(x) // 2 + 1])[-1], atol=1e-8)
    # One pass of Baum-Welch
    peer.set_params(n_iter=1, init_params="", params="st").fit(np.concatenate(X), list(map(len, X)))
    sums = model.family_.expect(
        {name: value[None] for name, value in model.params_.items()}, model._given(X).rows(model._read(X)[2])
    )
    np.testing.assert_allclose(
        sums["log_transitions"][0] / sums["log_transitions"][0].sum(1, keepdim=True), peer.transmat_, atol=1e-8
    )
    np.testing.assert_allclose(sums["log_start"][0] / len(X), peer.startprob_, atol=1e-8)


@pytest.mark.parametrize(("k", "published"), [(1, -391.9189), (2, -341.8787), (3, -328.5275), (4, -326.6749)])
def test_earthquakes(k, published):
    """Zucchini and MacDonald's figures. That for four states is only a local maximum."""
    reached = [ppl.HMM(k, "poisson", prior=None, random_state=seed).fit(QUAKES).score(QUAKES) for seed in range(3)]
    assert min(reached) > published - 1e-3
    assert k == 4 or max(reached) < published + 1e-3


def test_gaps_known_states_and_forbidden_transitions_together_equal_enumeration():
    start, moves = np.array([0.6, 0.4, 0]), np.array([[0.5, 0.5, 0], [0, 0.7, 0.3], [0.2, 0, 0.8]])
    model, x, y = (
        ppl.HMM.from_params(start, moves, rates=[1, 3, 5]),
        np.array([0, 2, np.nan, 6, np.nan, 1]),
        [None, None, 1, None, None, None],
    )
    paths = np.array([path for path in itertools.product(range(3), repeat=6) if path[2] == 1])
    mass = (
        start[paths[:, 0]]
        * moves[paths[:, :-1], paths[:, 1:]].prod(1)
        * np.nanprod(stats.poisson.pmf(x, 1 + 2 * paths), 1)
    )
    marginals = np.einsum("p,ptk->tk", mass / mass.sum(), paths[..., None] == np.arange(3))
    np.testing.assert_allclose(model.predict_proba([x[:1], x], y=[None, y])[1], marginals, atol=1e-12)
    np.testing.assert_array_equal(model.predict(x, y=y), paths[mass.argmax()])
    drawn = model.sample_states(x, 3000, random_state=0, y=y).T
    counts = (drawn[:, None] == paths).all(2).sum(0)
    assert counts[mass > 0].sum() == 3000
    assert np.abs(counts / 3000 - mass / mass.sum()).max() < 0.025
    with pytest.raises(ValueError, match="probability zero"):
        model.predict(x, y=[2, *y[1:]])


def test_drawn_paths_cross_the_pieces_of_a_long_sequence(monkeypatch):
    monkeypatch.setattr(chain, "CHUNK_CELLS", 1)
    model = ppl.HMM.from_params([0.5, 0.5], [[0, 1], [1, 0]], rates=[1, 1])
    paths = model.sample_states(np.ones(6000), 20, random_state=0)
    assert (np.diff(paths, axis=0) != 0).all()
    assert 0 < paths[0].sum() < 20


def test_the_only_viable_state_may_be_2000_nats_behind():
    model = ppl.HMM.from_params([1, 0], [[0.9, 0.1], [0, 1]], means=[0, 10], covariances=[1, 1])
    x = np.concatenate([[0.0], np.full(40, 10.0), np.zeros(100)])
    stays = stats.norm.logpdf(x).cumsum() + np.log(0.9) * np.arange(len(x))
    leaves = stays[:-1] + np.log(0.1) + stats.norm.logpdf(x, 10)[::-1].cumsum()[::-1][1:]
    assert model.score(x) == pytest.approx(logsumexp([stays[-1], *leaves]), rel=1e-12)
    assert model.filter(x)[40, 1] == pytest.approx(1)
    assert model.predict_proba(x)[40, 0] == pytest.approx(1)
    assert not model.predict(x).any()


@pytest.mark.parametrize("gaps", [False, True])
def test_the_distribution_serves_a_users_story_with_zeros_and_batches(gaps):
    start = torch.tensor([1.0, 0, 0]).double().requires_grad_()
    moves = (
        torch.tensor([[[0.5, 0.5, 0], [0, 0.7, 0.3], [0, 0, 1]], np.full((3, 3), 1 / 3).tolist()])
        .double()
        .requires_grad_()
    )
    means, trend = torch.randn(3, 2).double().requires_grad_(), torch.arange(4.0)[:, None]
    steps = ppl.HiddenMarkov(start, moves, lambda z: dist.Normal(means[z] + trend, 1.0).to_event(1), 4)
    x = steps.sample((5,))
    assert x.shape == (5, 2, 4, 2)
    x = x.masked_fill((torch.rand(x.shape) < 0.3) & gaps, torch.nan)
    paths = torch.tensor(list(itertools.product(range(3), repeat=4)))
    cells = dist.Normal(means[paths] + trend, 1.0).log_prob(x.nan_to_num()[:, :, None]) * ~x.isnan()[:, :, None]
    expected = (
        (start[paths[:, 0]] * moves[:, paths[:, :-1], paths[:, 1:]].prod(-1) * cells.sum((-1, -2)).exp()).sum(-1).log()
    )
    torch.testing.assert_close(steps.log_prob(x), expected)
    leaves = (start, moves, means)
    for leaf, ours, theirs in zip(
        leaves, *(torch.autograd.grad(s.sum(), leaves) for s in (steps.log_prob(x), expected))
    ):
        torch.testing.assert_close(ours, theirs * (leaf != 0))


def test_a_users_story_with_the_distribution_trains_in_float32():
    def story(x):
        moves = pyro.param("moves", torch.tensor([[0.8, 0.2], [0.2, 0.8]]), constraint=dist.constraints.simplex)
        rates = pyro.param("rates", torch.tensor([10.0, 30.0]), constraint=dist.constraints.positive)
        pyro.sample(
            "x", ppl.HiddenMarkov(torch.tensor([1.0, 0]), moves, lambda z: dist.Poisson(rates[z]), len(x)), obs=x
        )

    svi = pyro.infer.SVI(story, lambda x: None, pyro.optim.Adam({"lr": 0.05}), pyro.infer.Trace_ELBO())
    losses = [svi.step(torch.tensor(QUAKES.to_numpy()).float()) for _ in range(150)]
    assert losses[-1] == pytest.approx(341.8787, abs=0.01)


def test_a_left_to_right_model_is_found_and_stays_so():
    moves = np.array([[0.9, 0.1, 0, 0], [0, 0.9, 0.1, 0], [0, 0, 0.9, 0.1], [0, 0, 0, 1]])
    truth = ppl.HMM.from_params([1, 0, 0, 0], moves, means=[0, 4, 0, -4], covariances=[1, 1, 1, 1])
    X = truth.sample(40, length=50, random_state=0)
    model = ppl.HMM(4, allowed_starts=[1, 0, 0, 0], allowed_transitions=moves > 0, random_state=0).fit(X)
    np.testing.assert_allclose(model.means_[:, 0], [0, 4, 0, -4], atol=0.2)
    np.testing.assert_array_equal(model.transmat_ > 0, moves > 0)
    assert model.n_parameters_ == 3 + 8
    with pytest.raises(ValueError, match="not allowed"):
        model.fit(X[0], [0, 2, *[None] * 48])


def test_a_few_labels_name_the_states():
    y = pd.Series(None, QUAKES.index, object)
    y[[1943, 1986]] = ["active", "quiet"]
    model = ppl.HMM(2, "poisson", random_state=0).fit(QUAKES, y)
    assert list(model.classes_) == ["active", "quiet"]
    assert model.predict(QUAKES)[[1950, 1985]].tolist() == ["active", "quiet"]
    assert list(model.filter(QUAKES).columns) == ["active", "quiet"]


def test_regimes_that_share_their_symbols_are_found():
    truth = ppl.HMM.from_params(
        [0.5, 0.5], [[0.97, 0.03], [0.05, 0.95]], probs=[[1 / 6] * 6, [0.1] * 5 + [0.5]], categories=["123456"]
    )
    rolls = truth.sample(3000, random_state=0)
    assert isinstance(rolls, str)
    model = ppl.HMM(2, n_init=1, random_state=0).fit(rolls)
    assert model.score(rolls) > truth.score(rolls)


def test_a_target_is_predicted_from_the_other_columns_over_time():
    model = ppl.HMM.from_params(
        [0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [0, 2], [1, 1], [[0.8, 0.2], [0.3, 0.7]], columns=["a", "b"]
    )
    X = model.sample(20, random_state=0)
    np.testing.assert_allclose(
        model.predict_proba(X, target="b"), model.predict_proba(X.assign(b=np.nan)) @ model.probs_[0]
    )


@pytest.mark.filterwarnings("ignore:Components")
@pytest.mark.parametrize("case", ["outlier", "flat stretch", "constant", "short"])
def test_degenerate_series_give_a_valid_model(case):
    noise = np.random.default_rng(0).normal(size=50)
    x = {
        "outlier": [*noise, 1000],
        "flat stretch": [*noise, *[0.5] * 40, *noise],
        "constant": [0.5] * 9,
        "short": [0.5, 1.5],
    }[case]
    model = ppl.HMM(2, "gaussian", random_state=0).fit(x)
    np.testing.assert_allclose(model.transmat_.sum(1), 1)
    assert np.isfinite(model.score_samples([x, [1000.0, 1000.0, 0.0]])).all()
    assert model.covariances_.min() > 1e-4


def test_unused_states_are_reported():
    with pytest.warns(UserWarning, match="explain no row"):
        assert ppl.HMM(3, "gaussian", random_state=0).fit(np.tile([0.5, 90.5], 40)).unused_components_ == [2]


def test_units_and_offsets():
    x = ppl.HMM.from_params([0.5, 0.5], [[0.9, 0.1], [0.1, 0.9]], [0, 3], [1, 1]).sample(300, random_state=0)
    x = (x + 10_000).astype(np.float32)
    base, small = (ppl.HMM(2, random_state=0).fit(data) for data in (x, x.astype(float) * 1e-5))
    assert adjusted_rand_score(base.predict(x), small.predict(x.astype(float) * 1e-5)) == 1
    assert small.score(x.astype(float) * 1e-5) + 300 * np.log(1e-5) == pytest.approx(base.score(x), abs=1e-3)


def test_filtering_does_not_look_ahead():
    model = ppl.HMM(2, "poisson", random_state=0).fit(QUAKES)
    pd.testing.assert_frame_equal(model.filter(QUAKES)[:50], model.filter(QUAKES[:50]), check_exact=True)


def test_memory_follows_the_total_length_not_the_states():
    rng = np.random.default_rng(0)
    X = [rng.normal(size=n) for n in (1, 300_000, *[3] * 2000)]
    ppl.HMM(2, n_init=1, max_iter=1, tol=0).fit(X[2:])
    tracemalloc.start()
    assert np.isfinite(ppl.HMM(48, n_init=1, max_iter=1, tol=0, random_state=0).fit(X).score_samples(X)).all()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.25 * 300_000 * 48 * 8
    with pytest.raises(ValueError, match="pads nothing"):
        ppl.HMM(2).fit(X[2:4]).to_tensor(X)


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_gibbs_and_nuts_agree_with_their_labels_aligned():
    model = ppl.HMM(2, "poisson", random_state=0).fit(QUAKES)
    gibbs, nuts = (
        model.posterior(QUAKES, method, chains, 400, random_state=0) for method, chains in [("gibbs", 4), ("nuts", 1)]
    )
    for name in ("rates", "transmat"):
        assert az.rhat(gibbs)[name].max() < 1.02
        mean, sd = gibbs.posterior[name].mean(["chain", "draw"]), gibbs.posterior[name].std(["chain", "draw"])
        assert (abs(nuts.posterior[name].mean(["chain", "draw"]) - mean) < 0.3 * sd).all()
        np.testing.assert_allclose(nuts.posterior[name].std(["chain", "draw"]), sd, rtol=0.25)


def test_forward_validation_scores_each_block_given_its_past():
    found = ppl.HMM(2, "poisson", random_state=0, tol=1e-12).forward_validation(QUAKES, folds=2)
    for start, stop, value in found.itertuples(index=False):
        past = ppl.HMM(2, "poisson", random_state=0, tol=1e-12).fit(QUAKES[:start])
        assert value == pytest.approx(past.score(QUAKES[:stop]) - past.score(QUAKES[:start]), abs=1e-3)
    assert found["stop"].iloc[-1] == len(QUAKES)


def test_every_container_comes_back_as_it_went_in():
    polars = pytest.importorskip("polars")
    x = np.random.default_rng(0).normal(size=(3, 20, 2))
    model = ppl.HMM(2, n_init=1, random_state=0).fit(x)
    x[0, 3, 1], frames = np.nan, [pd.DataFrame(one, columns=["a", "b"]) for one in x]
    expected = model.impute(x)
    assert model.predict(x).shape == (3, 20)
    for X in (list(x), torch.tensor(x), list(torch.tensor(x)), [polars.DataFrame(one, ["a", "b"]) for one in x]):
        filled = model.impute(X)
        assert (type(filled), type(filled[0])) == (type(X), type(X[0]))
        np.testing.assert_allclose([np.asarray(one) for one in filled], expected)
    named = ppl.HMM(2, n_init=1, random_state=0).fit(frames)
    frames[1].iloc[2, 0] = np.nan
    pd.testing.assert_frame_equal(
        named.impute([frames[0], frames[1][["b", "a"]]])[1], named.impute(frames[1])[["b", "a"]]
    )


def test_bad_input_is_named():
    for X, y, options, message in [
        (np.ones((9, 1)), [4, 5], {}, "put them in a list"),
        ([[0.5], [1.5], [2.5]], None, {}, "no transition"),
        ([np.ones((4, 2)), np.ones((4, 3))], None, {}, "must be alike"),
        ([[1, 2], 3], None, {}, "mixes sequences"),
        (QUAKES, None, {"emission": "normal"}, "emission must be one of"),
        (QUAKES - 10, None, {"emission": "poisson"}, "counts are whole numbers"),
        (QUAKES, None, {"allowed_transitions": [[1, 1], [0, 0]]}, "after each state"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppl.HMM(2, **options).fit(X, y)


def test_the_transition_graph_shows_the_matrix():
    model = ppl.HMM.from_params([1, 0], [[0.9, 0.1], [0, 1]], rates=[1, 2])
    assert {text.get_text() for text in model.plot_transitions().axes[0].texts} == {
        "0\nstays 0.90",
        "1\nstays 1.00",
        "0.10",
    }


def test_the_distribution_checks_its_arguments_and_samples_given_known_states():
    start, moves = [0.5, 0.5], torch.tensor([[0.9, 0.1], [0.2, 0.8]])

    def emission(z):
        return dist.Normal(z.float(), 0.01)

    for make, message in [
        (lambda: ppl.HiddenMarkov(start, moves, emission, 4).log_prob(torch.zeros(4, 1)), r"end in shape \(4,\)"),
        (lambda: ppl.HiddenMarkov(start, moves.T, emission, 4), "transmat must hold probabilities"),
        (lambda: ppl.HiddenMarkov(start, moves.log(), emission, 4), "not logits"),
        (lambda: ppl.HiddenMarkov(start, moves, emission, 1, states=torch.tensor([2.0])), "from 0 to 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            make()
    drawn = ppl.HiddenMarkov(start, moves, emission, 3, states=torch.tensor([torch.nan, 1, torch.nan])).sample((4000,))
    np.testing.assert_allclose(drawn.mean(0), [0.8 / 0.9, 1, 0.8], atol=0.02)


def test_a_table_as_nested_lists_is_not_misread():
    X = np.random.default_rng(0).normal(size=(60, 2))
    model = ppl.HMM(2, n_init=1).fit(X)
    assert model.score(X.tolist()) == model.score(X)
    with pytest.raises(ValueError, match="60 short sequences"):
        model.fit(X.tolist())
    assert model.fit(list(np.array(X.tolist()))).n_features_in_ == 1
