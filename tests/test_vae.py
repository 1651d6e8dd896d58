"""The variational autoencoder."""

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import SVI, Predictive, Trace_ELBO, TraceMeanField_ELBO
from scipy import stats
from scipy.special import logsumexp
from torch import nn
from zoo import table

import ppl_models as ppl
from ppl_models.kernels.rows import Rows

MIXED = ["colour", "height", "visits", "coin", "width"]


def quick(**options):
    return ppl.VAE(**{"n_latent": 2, "max_iter": 8, "tol": 0, "random_state": 0, "n_importance_samples": 128} | options)


@pytest.fixture(scope="module")
def linear():
    """Rows near a plane, a linear autoencoder of them, and the PPCA that has its decoder's weights."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(800, 2)) @ rng.normal(size=(2, 6)) + 0.6 * rng.normal(size=(800, 6)) + 100
    options = {"hidden": (), "variance": "shared", "objective": "elbo", "validation_fraction": 0, "prior": None}
    model = quick(max_iter=120, learning_rate=0.02, n_samples=4, n_importance_samples=2048, **options).fit(X)
    mean = model.inverse_transform(np.zeros((1, 2)))[0]
    noise = float(model.module_.heads.normal(torch.zeros(6).double())[1].detach()[0] * model.module_.heads.unit[0]) ** 2
    return X, model, ppl.PPCA.from_params(mean, model.inverse_transform(np.eye(2)) - mean, noise)


def test_a_linear_decoder_reaches_ppca(linear):
    X, model, same = linear
    assert model.score(X) == pytest.approx(ppl.PPCA(2, prior=None).fit(X).score(X), abs=0.01)
    np.testing.assert_allclose(model.score_samples(X), same.score_samples(X), atol=0.01)
    found = model.diagnose(X[:200])
    assert 0 < found["gap"] < 0.05
    assert found["active_units"] == model.active_units_ == 2


def test_the_bound_rises_to_the_likelihood(linear):
    X, model, same = linear
    X, blurred = X[:300], ppl.VAE()
    vars(blurred).update(vars(model) | {"params_": dict(model.params_), "_cached": {}})
    blurred.params_["encoder.0.bias"] = model.params_["encoder.0.bias"] + torch.tensor([0, 0, 4.0, 4.0])  # a poor guide
    shortfalls = [same.score(X) - blurred.importance_weighted_bound(X, k).mean() for k in (2, 16, 128, 4096)]
    assert shortfalls[0] > shortfalls[1] > shortfalls[2] > abs(shortfalls[3])
    assert abs(shortfalls[3]) < 0.01


def test_gaps_and_noise_that_training_never_saw(linear):
    X, model, same = linear
    gappy = np.where(np.random.default_rng(1).random((30, 6)) < 0.5, np.nan, X[:30])
    np.testing.assert_allclose(model.score_samples(gappy), same.score_samples(gappy), atol=0.1)
    np.testing.assert_allclose(model.impute(gappy), same.impute(gappy), atol=0.12)
    np.testing.assert_allclose(model.transform(gappy), same.transform(gappy), atol=0.12)
    np.testing.assert_allclose(model.denoise(gappy, 1.5), same.denoise(gappy, 1.5), atol=0.12)
    found, expected = (one.sample(3000, {0: 102.0}, random_state=0)[:, 1:] for one in (model, same))
    assert stats.ks_2samp(found, expected).pvalue.min() > 1e-3


@pytest.mark.parametrize("components", [1, 3])
def test_scores_equal_quadrature_over_the_story(components):
    X = table()[MIXED]
    model = quick(
        n_latent=1, column_types={"visits": "count"}, n_prior_components=components, n_importance_samples=4096
    ).fit(X)
    grid, x = torch.linspace(-9, 9, 3001).double()[:, None, None], model.to_tensor(X[:20])
    trace = pyro.poutine.trace(pyro.condition(model.model_, {"z": grid})).get_trace(x)
    joint = sum(trace.nodes[site]["fn"].log_prob(trace.nodes[site]["value"]) for site in "zx").detach()
    np.testing.assert_allclose(model.score_samples(X[:20]), logsumexp(joint, 0) + np.log(18 / 3000), atol=0.02)


@pytest.mark.parametrize(
    ("options", "elbo"),
    [
        ({"objective": "elbo"}, TraceMeanField_ELBO()),
        ({"objective": "elbo", "n_prior_components": 3}, Trace_ELBO()),
    ],
)
def test_the_training_loss_is_pyros(options, elbo):
    X = table()[MIXED]
    model = quick(kl_warmup=0, **options).fit(X)
    x = model.to_tensor(X)
    learner = model._learner(model.family_, Rows(x, torch.ones(len(x))), 100, None)
    learner.net = model.module_.float()
    model.family_.dtype = torch.float32
    torch.manual_seed(1)
    ours = learner.loss(torch.arange(len(x)), 1.0).item()
    torch.manual_seed(1)
    assert ours == pytest.approx(elbo.loss(model.model_, model.guide_, x) / len(x), rel=1e-5)


def test_the_importance_weighted_gradient_is_unbiased():
    X = table(gaps=0)[MIXED][:40]
    model = quick(n_samples=4, kl_warmup=0, hidden=(), dropout=0).fit(X)
    x = model.to_tensor(X).repeat(1500, 1)
    learner = model._learner(model.family_, Rows(x, torch.ones(len(x))), 100, None)
    learner.loss(torch.arange(len(x)), 1.0).backward()
    net, seen = learner.net, learner.seen
    ours = torch.cat([leaf.grad.flatten() for leaf in net.parameters()])
    mean, log_scale = (part[:, None] for part in net.encode(seen))
    z = (guide := torch.distributions.Normal(mean, log_scale.exp())).rsample((4,))[:, :, 0].transpose(0, 1)
    weights = net.heads.log_prob(net.decode(z), seen.take((slice(None), None))) + net.generator.prior().log_prob(z)
    plain = torch.autograd.grad(-(weights - guide.log_prob(z).sum(-1)).logsumexp(1).mean(), list(net.parameters()))
    torch.testing.assert_close(ours, torch.cat([slope.flatten() for slope in plain]), atol=0.02, rtol=0.03)


def test_the_elbo_is_reconstruction_less_kl():
    model, X = quick().fit(table()[MIXED]), table(seed=1)[MIXED][:50]
    terms, x = model.elbo(X, 2048), model.to_tensor(X)
    guide = pyro.poutine.trace(model.guide_).get_trace(x).nodes["z"]["fn"].base_dist
    np.testing.assert_allclose(
        terms["kl"], torch.distributions.kl_divergence(guide, torch.distributions.Normal(0, 1)).sum(1).detach()
    )
    loss = Trace_ELBO(2000, max_plate_nesting=1, vectorize_particles=True).loss(model.model_, model.guide_, x)
    assert terms["elbo"].mean() == pytest.approx(-loss / 50, abs=0.02)
    assert terms.index.equals(X.index)


def test_stock_pyro_trains_a_copy():
    model, X = quick(max_iter=1).fit(table()[MIXED]), table(seed=1)[MIXED]
    before, x = model.score_samples(X[:5]), model.to_tensor(X)
    svi = SVI(model.model_, model.guide_, pyro.optim.Adam({"lr": 0.01}), Trace_ELBO())
    losses = [svi.step(x) for _ in range(30)]
    assert losses[-1] < losses[0] - 50
    np.testing.assert_array_equal(model.score_samples(X[:5]), before)
    assert Predictive(model.model_, guide=model.guide_, num_samples=2)(n=7)["x"].shape == (2, 7, 5)


def test_a_default_fit_of_a_mixed_table_with_gaps():
    penguins = ppl.datasets.load_penguins()
    hidden = penguins.mask(np.random.default_rng(0).random(penguins.shape) < 0.2)
    model = ppl.VAE(random_state=0).fit(hidden)
    filled, gaps = model.impute(hidden), hidden.isna() & penguins.notna()
    assert model.converged_
    assert (filled["species"] == penguins["species"])[gaps["species"]].mean() > 0.85
    errors = (filled["body_mass_g"] - penguins["body_mass_g"])[gaps["body_mass_g"]]
    assert errors.std() < 0.6 * penguins["body_mass_g"].std()
    assert model.sample(3).dtypes.equals(hidden.dtypes)


def test_collapse_is_reported_and_free_bits_prevent_it():
    X = np.tile(np.arange(256)[:, None] >> np.arange(8) & 1, (8, 1))  # exactly independent
    options = {
        "objective": "elbo",
        "hidden": (),
        "max_iter": 15,
        "learning_rate": 0.01,
        "kl_warmup": 0,
        "validation_fraction": 0,
    }
    with pytest.warns(UserWarning, match="code has collapsed"):
        collapsed = quick(**options).fit(X)
    assert collapsed.kl_per_dimension_.sum() == pytest.approx(collapsed.elbo(X)["kl"].mean())
    assert quick(free_bits=0.5, **options).fit(X).kl_per_dimension_.min() > 0.3


def test_heavy_tails_constant_columns_and_units():
    rng = np.random.default_rng(0)
    X = np.column_stack([rng.standard_cauchy((300, 2)), np.full(300, 7.0)])
    X[0, 0] = 1e9
    scores = [quick(variance="row").fit(rows).score_samples(rows[:50]) for rows in (X, 1e-5 * X + 1)]
    assert np.isfinite(scores[0]).all()
    np.testing.assert_allclose(scores[1] + 3 * np.log(1e-5), scores[0], atol=0.02)


def test_grey_levels_are_refused_by_a_bernoulli_likelihood():
    with pytest.raises(ValueError, match="Threshold grey levels"):
        ppl.VAE(likelihood="bernoulli").fit(ppl.datasets.load_mnist()[0][:50])


@pytest.mark.parametrize("shape", [(9, 7), (9, 7, 3), (3, 9, 7)])
def test_images_keep_their_shape_through_a_convolutional_network(shape, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(60, *[1] * len(shape))) + 0.3 * rng.normal(size=(60, *shape))
    X[rng.random(X.shape) < 0.05] = np.nan
    model = quick(network="conv", variance="row", max_iter=15, n_samples=2, n_importance_samples=8, hidden=16).fit(X)
    assert np.nanstd(model.inverse_transform(model.transform(X[:20])) - X[:20]) < 0.6
    model.save(tmp_path / "vae.ppl")
    assert ppl.load(tmp_path / "vae.ppl").sample(4).shape == model.impute(X[:4]).shape == (4, *shape)
    figures = [model.plot_reconstructions(X, 3), model.plot_samples(3), model.plot_interpolation(X, 3, 2)]
    assert {figure.axes[0].images[0].get_array().shape for figure in figures} == {(20, 24, 3)}
    assert model.plot_manifold(4).axes[0].images[0].get_array().shape == (40, 32, 3)
    assert sum(len(dots.get_offsets()) for dots in model.plot_latent(X[:9], np.arange(9) % 2).axes[0].collections) == 9


def test_your_own_networks_are_copied_and_saved(tmp_path):
    X = ppl.datasets.load_digits().to_numpy()[:300, :64].reshape(-1, 8, 8) > 7
    encoder = nn.Sequential(nn.Flatten(), nn.Linear(64, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4))
    decoder, before = nn.Linear(2, 64), encoder[1].weight.clone()
    model = quick(encoder=encoder, decoder=decoder, learning_rate=0.03, max_iter=60, prior=None).fit(X)
    assert model.score(X) > ppl.Bernoulli().fit(X.reshape(300, 64)).score(X.reshape(300, 64)) + 1
    assert before.equal(encoder[1].weight)
    model.save(tmp_path / "vae.ppl")
    np.testing.assert_array_equal(
        ppl.load(tmp_path / "vae.ppl", encoder=encoder, decoder=decoder).score(X), model.score(X)
    )
    with pytest.raises(ValueError, match="pass it again"):
        ppl.load(tmp_path / "vae.ppl")
    for options, message in [
        ({"encoder": encoder, "n_latent": 3}, "3 means"),
        ({"decoder": nn.Linear(2, 9)}, "64 numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            quick(**options).fit(X)


def test_bfloat16_leaves_the_fit_unharmed():
    X = ppl.datasets.load_digits().to_numpy()[:600, :64] > 7
    single, half = (quick(n_latent=6, precision=precision).fit(X).score(X) for precision in ("float32", "bfloat16"))
    assert 0 < abs(single - half) < 0.1


def test_codes_and_checks_go_to_arviz(linear):
    X, model, same = linear
    result = model.posterior(pd.DataFrame(X[:9], index=list("abcdefghi")), draws=250, random_state=0)
    codes = result.posterior["z"]
    assert codes.coords["row"].values.tolist() == list("abcdefghi")
    np.testing.assert_allclose(codes.mean(["chain", "draw"]), same.transform(X[:9]), atol=0.08)
    np.testing.assert_allclose(codes.var(["chain", "draw"]), same.code_covariances(X[:9]).diagonal(0, 1, 2), rtol=0.3)
    np.testing.assert_allclose(
        result.posterior_predictive["x"].mean(["chain", "draw"]),
        same.inverse_transform(same.transform(X[:9])),
        atol=0.15,
    )
    assert result.prior_predictive["x"].shape == (1, 100, *result.observed_data["x"].shape)
