"""``Warped`` and ``Blend``, beyond the contract suite."""

import itertools

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import Trace_ELBO
from scipy import optimize, special, stats

import ppl_models as ppl


def households(n=1500, seed=0):
    rng = np.random.default_rng(seed)
    wealth = rng.normal(size=n)
    return pd.DataFrame(
        {
            "income": np.exp(10 + 0.9 * wealth).round(2),
            "children": rng.poisson(np.exp(0.1 - 0.4 * wealth)),
            "debt": np.maximum(0, 300 * (rng.normal(size=n) - wealth)),
            "rating": np.clip(np.rint(3 + wealth + rng.normal(size=n)), 1, 5).astype(int),
            "share": special.expit(2 * wealth + rng.normal(size=n)).round(3),
            "size": rng.choice([10, 20, 50], n),
            "same": 2.5,
        }
    )


def assert_possible(rows):
    assert (rows["income"] > 0).all()
    np.testing.assert_array_equal(rows["income"], rows["income"].round(2))
    assert ((rows["children"] >= 0) & (rows["children"] % 1 == 0) & (rows["debt"] >= 0)).all()
    assert set(rows["rating"]) <= {1, 2, 3, 4, 5}
    assert rows["share"].between(0, 1).all()
    assert set(rows["size"]) <= {10, 20, 50}
    assert set(rows["same"]) == {2.5}


@pytest.mark.parametrize(
    "model",
    [
        ppl.Mixture(2, n_init=1),
        ppl.RNADE(2, ordering="agnostic", max_iter=10, tol=0),
        ppl.VAE(2, max_iter=10, tol=0, n_importance_samples=20),
    ],
    ids=repr,
)
@pytest.mark.filterwarnings("ignore:The code has collapsed")
def test_every_answer_is_a_value_that_could_occur(model):
    X = households(600)
    gappy = X.mask(np.random.default_rng(0).random(X.shape) < 0.2)
    model = ppl.Warped(model, random_state=0).fit(gappy)
    for rows in (
        model.sample(2000),
        model.sample(50, {"income": 900}),
        model.impute(gappy[:80]),
        *model.impute(gappy[:80], 2),
    ):
        assert_possible(rows)
    assert_possible(model.denoise(gappy[:20], {"income": 5000, "share": 0.2}))


def test_samples_have_the_heap_the_skew_and_the_counts():
    X = households(4000)
    drawn = ppl.Warped(ppl.Mixture(3, n_init=1), random_state=0).fit(X).sample(20_000)
    assert (drawn["debt"] == 0).mean() == pytest.approx((X["debt"] == 0).mean(), abs=0.03)
    assert stats.kstest(np.log(drawn["income"]), stats.norm(10, 0.9).cdf).statistic < 0.03
    for name in ("children", "rating"):
        shares = [rows[name].value_counts(normalize=True) for rows in (X, drawn)]
        assert shares[0].sub(shares[1], fill_value=0).abs().max() < 0.03


@pytest.mark.parametrize("unit", [1, 1e-5, 1e4])
def test_a_skewed_columns_score_is_in_its_own_units(unit):
    train, test = np.exp(np.random.default_rng(0).normal(1, 0.8, (2, 4000, 1))) * unit
    truth = stats.lognorm(0.8, scale=np.e * unit).logpdf(test).mean()
    assert ppl.Warped(ppl.Gaussian(), random_state=0).fit(train).score(test) == pytest.approx(truth, abs=0.01)


def test_a_ratings_score_is_the_latent_gaussians_mass_over_its_cell():
    model = ppl.Warped(ppl.Gaussian(), n_points=1024, random_state=0).fit(households()[["rating"]])
    edges = model.family_.warp.bend.to_latent(torch.arange(1.5, 5)[:, None].double())[0][:, 0]
    latent = stats.norm(model.member_.mean_[0], model.member_.covariance_[0, 0] ** 0.5)
    mass = np.diff([0, *latent.cdf(edges), 1])
    np.testing.assert_allclose(np.exp(model.score_samples(pd.DataFrame({"rating": range(1, 6)}))), mass, rtol=2e-3)


def test_the_storys_mean_weight_is_the_score():
    X = households(400)[["rating", "income"]]
    model = ppl.Warped(ppl.Gaussian(), n_points=256, random_state=0).fit(X)

    def log_joint(x):
        return -Trace_ELBO().loss(model.model_, model.guide_, x)

    x = model.to_tensor(X[:3])
    log_prior = log_joint(torch.full_like(x[:1], torch.nan))
    found = [special.logsumexp([log_joint(row[None]) - log_prior for _ in range(200)], b=1 / 200) for row in x]
    np.testing.assert_allclose(found, model.score_samples(X[:3]), atol=0.08)


def test_a_value_past_a_bound_is_very_unlikely_but_still_scored():
    X = households()
    model = ppl.Warped(ppl.Mixture(2, n_init=1), random_state=0).fit(X)
    odd = pd.concat(
        [X[:1], X[:1].assign(children=-1), X[:1].assign(children=-40), X[:1].assign(rating=6, share=np.nan)]
    )
    scores = model.score_samples(odd)
    assert np.isfinite(scores).all()
    assert scores[2] < scores[1] < scores[0] - 10
    assert (model.anomaly_pvalues(odd)[1:] < 0.005).all()
    assert model.impute(odd)["rating"].iloc[3] == 6


def test_your_own_bounds():
    X = pd.DataFrame({"mark": np.random.default_rng(0).uniform(3, 19, 300)})
    model = ppl.Warped(ppl.Gaussian(), bounds={"mark": (2, 20)}, random_state=0).fit(X)
    assert model.sample(5000)["mark"].agg(["min", "max"]).tolist() == [2, 20]
    with pytest.raises(ValueError, match="outside its bounds"):
        ppl.Warped(ppl.Gaussian(), bounds={"mark": (5, None)}).fit(X)


def test_a_code_between_two_others_is_not_their_average():
    rng = np.random.default_rng(0)
    code = rng.integers(3, size=900)
    X = pd.DataFrame({"code": code, "x": rng.normal(size=900) + 8 * (code == 1)})
    model = ppl.Warped(ppl.Mixture(3), random_state=0).fit(X, X["code"])
    assert model.impute(pd.DataFrame({"code": [np.nan] * 2, "x": [0.0, 8.0]}))["code"].tolist() in ([0, 1], [2, 1])


def test_a_model_of_categories_takes_ratings_and_names_what_it_cannot():
    X = households()
    model = ppl.Warped(ppl.Categorical(prior=None)).fit(X[["rating", "size"]])
    shares = X["rating"].value_counts(normalize=True)
    assert model.score_kind_ == "exact"
    np.testing.assert_allclose(np.exp(model.score_samples(X[:9].assign(size=np.nan))), shares[X["rating"][:9]])
    with pytest.raises(ValueError, match=r"'income'.*NADE cannot take"):
        ppl.Warped(ppl.NADE()).fit(X)


def test_a_blends_weights_maximise_the_likelihood():
    members = [ppl.Gaussian.from_params([mean], 1.0) for mean in (0, 2)]
    x = np.random.default_rng(0).normal(size=(500, 1)) + 2 * (np.arange(500) < 150)[:, None]
    densities = stats.norm.pdf(x, [0, 2])
    best = optimize.minimize_scalar(lambda w: -np.log(densities @ [w, 1 - w]).sum(), bounds=(0, 1)).x
    blend = ppl.Blend(members, prior=None, tol=1e-12).fit(x)
    assert blend.weights_[0] == pytest.approx(best, abs=1e-4)
    np.testing.assert_allclose(blend.score_samples(x), np.log(densities @ blend.weights_))
    draws = ppl.Blend(members).fit(x).posterior(x, random_state=0).posterior["weights"].values[..., 0]
    grid = np.linspace(0.001, 0.999, 999)
    exact = special.softmax(np.log(densities @ [grid, 1 - grid]).sum(0) + stats.beta.logpdf(grid, 1.5, 1.5))
    assert draws.mean() == pytest.approx(exact @ grid, abs=0.004)


def test_a_blend_of_families_sums_to_one_and_survives_a_file(tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).random((300, 1)) < np.linspace(0.2, 0.8, 4)).astype(int).add_prefix("x")
    members = {"classes": ppl.LatentClass(2), "network": ppl.BayesianNetwork(), "NADE": ppl.NADE(max_iter=3, tol=0)}
    blend = ppl.Blend.from_params({name: model.fit(X) for name, model in members.items()}, [0.5, 0.3, 0.2])
    space = pd.DataFrame(itertools.product([0, 1], repeat=4), columns=X.columns)
    mass = np.exp(blend.score_samples(space))
    assert mass.sum() == pytest.approx(1, abs=1e-5)
    counts = np.bincount(blend.sample(20_000, random_state=0).to_numpy() @ [8, 4, 2, 1], minlength=16)
    assert stats.chisquare(counts, mass / mass.sum() * 20_000).pvalue > 1e-3
    blend.save(tmp_path / "blend.ppl")
    again = ppl.load(tmp_path / "blend.ppl")
    np.testing.assert_array_equal(again.score_samples(space), blend.score_samples(space))
    assert again.classes_.tolist() == list(again.models) == list(members)


def test_members_must_score_the_same_thing():
    X = households(200)[["rating"]]
    with pytest.raises(ValueError, match=r"density and a probability.*'rating'"):
        ppl.Blend.from_params([ppl.Gaussian().fit(X), ppl.Warped(ppl.Gaussian()).fit(X)])
    with pytest.raises(ValueError, match="not fitted"):
        ppl.Blend([ppl.Gaussian()]).fit(X)


def test_a_model_samples_inside_the_users_own_plate():
    with pyro.plate("rows", 3, dim=-1):
        assert ppl.Bernoulli.from_params([0.5]).sample(7).shape == (7, 1)
