"""PCA, probabilistic PCA, factor analysis and their mixture, against closed forms, peers and published figures."""

import tracemalloc

import arviz as az
import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import SVI, TraceMeanField_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import linalg, stats
from sklearn import decomposition
from sklearn.metrics import adjusted_rand_score
from statsmodels.multivariate.factor_rotation import rotate_factors

import ppl_models as ppl
from ppl_models.kernels import lowrank

ABILITIES = ppl.datasets.load_abilities()
MODELS = [ppl.PCA, ppl.PPCA, ppl.FactorAnalysis]


def simulate(n=300, d=8, q=2, gaps=0.0, noise=0.6, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, q)) @ rng.normal(size=(q, d)) + noise * rng.uniform(0.6, 1.4, d) * rng.normal(size=(n, d))
    return np.where(rng.random(X.shape) < gaps, np.nan, X + np.arange(d))


def same_up_to_order_and_sign(ours, theirs, atol):
    order = np.abs(np.linalg.pinv(ours) @ theirs).argmax(1)
    np.testing.assert_allclose(ours, theirs[:, order] * np.sign((ours * theirs[:, order]).sum(0)), atol=atol)
    return order


@pytest.mark.parametrize(("n", "d", "q"), [(300, 8, 3), (300, 8, 8), (20, 50, 4), (500, 1100, 3), (600, 450, 3)])
def test_pca_equals_scikit_learns(n, d, q):
    X = simulate(n, d, 3)
    ours, theirs = ppl.PCA(q).fit(X), decomposition.PCA(q, svd_solver="full").fit(X)
    np.testing.assert_allclose(ours.components_, theirs.components_, atol=1e-7)
    np.testing.assert_allclose(ours.explained_variance_ * n / (n - 1), theirs.explained_variance_)
    np.testing.assert_allclose(ours.explained_variance_ratio_, theirs.explained_variance_ratio_)
    np.testing.assert_allclose(ours.transform(X), theirs.transform(X), atol=1e-6)
    np.testing.assert_allclose(ours.inverse_transform(X[:, :q]), theirs.inverse_transform(X[:, :q]), atol=1e-6)


def test_pca_keeps_small_axes_beside_huge_ones():
    X = simulate(d=4) * [1e4, 1, 1, 0.1]
    np.testing.assert_allclose(
        ppl.PCA(3).fit(X).components_, decomposition.PCA(3, svd_solver="full").fit(X).components_, atol=1e-5
    )


def test_pca_takes_a_share_of_the_variance():
    X = simulate()
    assert ppl.PCA(0.95).fit(X).n_components_ == decomposition.PCA(0.95).fit(X).n_components_


def test_alternating_codes_and_subspace_reaches_the_closed_form():
    X = simulate(q=3)
    closed, iterative = ppl.PCA(3).fit(X), ppl.PCA(3, method="em", tol=1e-12, random_state=0).fit(X)
    assert closed.n_iter_ == 1 < iterative.n_iter_
    np.testing.assert_allclose(iterative.components_, closed.components_, atol=1e-5)
    # One pass moves the subspace just as least squares for the codes, and then for the decoder, does.
    first, second = (ppl.PCA(3, method="em", prior=None, tol=0, max_iter=k, random_state=0).fit(X) for k in (1, 2))
    decoder = np.linalg.lstsq(first.transform(X), X - X.mean(0))[0]
    assert linalg.subspace_angles(decoder.T, second.components_.T).max() < 1e-9
    assert linalg.subspace_angles(decoder.T, first.components_.T).max() > 1e-3


def test_pcas_second_step_is_orthogonal_to_its_plane():
    model = ppl.PCA(2).fit(simulate())
    sites = pyro.poutine.trace(pyro.condition(model.model_, model.guide_())).get_trace(n=5).nodes
    np.testing.assert_allclose(model.transform(sites["x"]["value"].detach()), sites["z"]["value"].detach(), atol=1e-9)


@pytest.mark.parametrize("method", ["auto", "em"])
def test_ppca_equals_tipping_and_bishops_formula(method):
    X = simulate()
    values, vectors = np.linalg.eigh(np.cov(X.T, bias=True))
    model = ppl.PPCA(2, method=method, prior=None, tol=1e-13, random_state=0).fit(X)
    assert model.noise_variance_ == pytest.approx(values[:-2].mean())
    same_up_to_order_and_sign(model.components_.T, vectors[:, -2:] * np.sqrt(values[-2:] - values[:-2].mean()), 1e-5)
    assert model.history_[-1] == pytest.approx(model.score(X))


@pytest.mark.parametrize("method", ["auto", "em"])
@pytest.mark.parametrize(("prior", "atol"), [(None, 5.1e-4), ("weak", 2e-3)])
def test_holzinger_and_swineford(method, prior, atol):
    """The figures are those of R's factanal and lavaan."""
    model = ppl.FactorAnalysis(3, method=method, prior=prior, tol=1e-9).fit(ABILITIES)
    published = [0.513, 0.749, 0.543, 0.279, 0.243, 0.305, 0.502, 0.469, 0.543]
    np.testing.assert_allclose(model.uniquenesses_, published, atol=atol)
    assert model.score_samples(ABILITIES).sum() == pytest.approx(-3706.541, abs=2e-3)
    assert model.likelihood_ratio_test(ABILITIES) == pytest.approx((22.38, 12, 0.0335), abs=4e-3)
    assert (model.n_parameters_, model.heywood_columns_) == (42, [])


@pytest.mark.parametrize(("n", "d"), [(200, 10), (40, 300), (400, 200)])
def test_factor_analysis_is_at_least_as_likely_as_scikit_learns(n, d):
    X = simulate(n, d, 3)
    theirs = decomposition.FactorAnalysis(3, tol=1e-6, svd_method="lapack").fit(X)
    ours = ppl.FactorAnalysis(3, prior=None).fit(X)
    assert -1e-7 < ours.score(X) - theirs.score(X) < 1e-4
    known = ppl.FactorAnalysis.from_params(theirs.mean_, theirs.components_, theirs.noise_variance_)
    np.testing.assert_allclose(known.transform(X), theirs.transform(X), atol=1e-9)


def test_rotations_equal_statsmodels():
    plain = ppl.FactorAnalysis(3).fit(ABILITIES)
    loadings = plain.loadings_.to_numpy()
    lengths = np.linalg.norm(loadings, axis=1, keepdims=True)
    varimax = rotate_factors(loadings / lengths, "varimax", tol=1e-8)[0] * lengths
    shear = np.linalg.lstsq(varimax, varimax * np.abs(varimax) ** 3)[0]
    promax = varimax @ shear * np.sqrt(np.diag(np.linalg.inv(shear.T @ shear)))
    oblimin = rotate_factors(loadings, "quartimin", tol=1e-8)[0]
    for rotation, expected in {"varimax": varimax, "promax": promax, "oblimin": oblimin}.items():
        model = ppl.FactorAnalysis(3, rotation=rotation).fit(ABILITIES)
        same_up_to_order_and_sign(model.loadings_.to_numpy(), expected, 1e-6)
        assert (model.loadings_.sum() > 0).all()
        assert (model.loadings_**2).sum().is_monotonic_decreasing
        common = model.components_.T @ model.factor_correlations_ @ model.components_
        np.testing.assert_allclose(common + np.diag(model.noise_variance_), plain.get_covariance(), atol=1e-10)
        codes = model.transform(ABILITIES)
        pd.testing.assert_frame_equal(
            model.inverse_transform(codes), plain.inverse_transform(plain.transform(ABILITIES))
        )
        total = np.cov(codes.T, bias=True) + model.code_covariances(ABILITIES).mean(0)
        np.testing.assert_allclose(total, model.factor_correlations_, atol=1e-5)


@pytest.mark.parametrize("cls", MODELS)
def test_gaps_are_conditioned_on_exactly(cls):
    X = simulate(gaps=0.3)
    X[0], X[1, 1:] = np.nan, np.nan
    model = cls(2, random_state=0).fit(X)
    covariance, codes, spreads = model.get_covariance(), model.transform(X), model.code_covariances(X)
    prior = np.diag(model.explained_variance_) if cls is ppl.PCA else np.eye(2)
    with_code, scores, filled = prior @ model.components_, model.score_samples(X), model.impute(X)
    for i, row in enumerate(X[:20]):
        seen = ~np.isnan(row)
        inverse, offset = np.linalg.inv(covariance[seen][:, seen]), (row - model.mean_)[seen]
        expected = stats.multivariate_normal.logpdf(offset, cov=covariance[seen][:, seen]) if seen.any() else 0
        assert scores[i] == pytest.approx(expected)
        np.testing.assert_allclose(filled[i], model.mean_ + covariance[:, seen] @ inverse @ offset, atol=1e-9)
        np.testing.assert_allclose(codes[i], with_code[:, seen] @ inverse @ offset, atol=1e-9)
        np.testing.assert_allclose(spreads[i], prior - with_code[:, seen] @ inverse @ with_code[:, seen].T, atol=1e-9)


def test_enough_factors_fit_gaps_as_a_full_covariance_does():
    X = simulate(d=4, gaps=0.25)
    full, low = (model.fit(X) for model in (ppl.Gaussian(prior=None, tol=1e-12), ppl.PPCA(3, prior=None, tol=1e-12)))
    np.testing.assert_allclose(low.get_covariance(), full.covariance_, atol=1e-4)
    assert low.n_parameters_ == full.n_parameters_ == ppl.FactorAnalysis(4).fit(ABILITIES.iloc[:, :4]).n_parameters_


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_the_routes_to_the_statistics_agree(gaps):
    x, weights = torch.from_numpy(simulate(70, gaps=gaps)), torch.rand(2, 3, 70).double()
    factors = lowrank.Factors(*(torch.randn(2, 3, *shape).double() for shape in [(8,), (8, 2), (8,)]))
    direct = lowrank.expected_regression(lowrank.infer(x, factors), weights, factors)
    torch.testing.assert_close(lowrank.dense_regression(x, weights, factors), direct)
    copies = 300
    drawn = lowrank.draw(x.repeat(copies, 1), factors, np.random.default_rng(0))
    for found, expected in zip(lowrank.regression(*drawn, weights.repeat(1, 1, copies) / copies), direct):
        assert (found - expected).norm() < 0.02 * expected.norm()
    matrices = factors.loadings @ factors.loadings.mT
    many = matrices.repeat(7, 1, 1, 1)
    torch.testing.assert_close(lowrank.invert_shifted(many), lowrank.plain_invert_shifted(many))


def test_an_amortised_linear_guide_reaches_the_exact_posterior():
    model = ppl.FactorAnalysis(3).fit(ABILITIES)
    x, fixed = model.to_tensor(ABILITIES), {name: value.detach() for name, value in model.guide_().items()}
    centred = x - x.mean(0)

    def posterior():
        weights = pyro.param("weights", torch.zeros(9, 3).double())
        spread = pyro.param("spread", torch.eye(3).double(), constraint=dist.constraints.lower_cholesky)
        return dist.MultivariateNormal(centred @ weights, scale_tril=spread)

    def guide(x):
        with pyro.plate("rows", len(x)):
            pyro.sample("z", posterior())

    for rate in (0.03, 0.003):
        svi = SVI(pyro.condition(model.model_, fixed), guide, pyro.optim.Adam({"lr": rate}), TraceMeanField_ELBO())
        for _ in range(200):
            svi.step(x)
    exact = dist.MultivariateNormal(model.transform(x), torch.from_numpy(model.code_covariances(x)))
    assert torch.distributions.kl_divergence(posterior(), exact).mean() < 0.005


def test_an_autoguide_needs_to_cover_only_the_parameters():
    X = simulate(gaps=0.1)
    model = ppl.PPCA(2, method="svi", guide=AutoNormal, max_iter=150, tol=0, random_state=0).fit(X)
    assert model.score(X) == pytest.approx(ppl.PPCA(2).fit(X).score(X), abs=0.05)


@pytest.mark.parametrize("gaps", [0, 0.1])
def test_bic_finds_the_number_of_factors(gaps, tmp_path):
    X = simulate(d=10, q=3, gaps=gaps)
    ppl.FactorAnalysis("bic", random_state=0).fit(X).save(tmp_path / "model.ppl")
    model = ppl.load(tmp_path / "model.ppl")
    assert (model.n_components, model.n_components_, list(model.selection_.index)) == ("bic", 3, [1, 2, 3, 4, 5])
    assert model.selection_.loc[3, "bic"] == pytest.approx(model.bic(X))


@pytest.mark.parametrize("gaps", [0, 0.1])
@pytest.mark.parametrize("kind", ["no noise", "copy"])
def test_a_heywood_case_is_bounded_and_named(kind, gaps):
    rng = np.random.default_rng(3)
    correlation = [[1, 0.8, 0.75], [0.8, 1, 0.5], [0.75, 0.5, 1]]  # one factor needs a loading of 1.1 for the first
    X = pd.DataFrame(rng.multivariate_normal(np.zeros(3), correlation, 400), columns=["a", "b", "c"])
    X, expected = (X.assign(d=2 * X["a"]), ["a", "d"]) if kind == "copy" else (X, ["a"])
    X = X.mask(rng.random(X.shape) < gaps)
    for prior in ("weak", None):
        with pytest.warns(UserWarning, match="Heywood case.*'a'"):
            model = ppl.FactorAnalysis(1, prior=prior).fit(X)
        assert model.heywood_columns_ == expected
        assert (model.noise_variance_ > 1e-9).all()
        assert np.isfinite(model.score_samples(X)).all()


@pytest.mark.parametrize("cls", MODELS)
@pytest.mark.parametrize("gaps", [0, 0.1])
def test_units_and_offsets(cls, gaps):
    X = (simulate(gaps=gaps) + 10_000).astype(np.float32)
    centred = X.astype(float) - 10_000
    base, units = cls(2).fit(centred), np.geomspace(1e-8, 1e8, 8) if cls is ppl.FactorAnalysis else np.full(8, 1e-5)
    for data, scale in [(X, np.ones(8)), (X.astype(float) * units, units)]:
        other = cls(2).fit(data)
        np.testing.assert_allclose(
            other.score_samples(data) + ~np.isnan(X) @ np.log(scale), base.score_samples(centred), atol=2e-3
        )
        np.testing.assert_allclose(
            other.transform(data) / (scale[0] if cls is ppl.PCA else 1), base.transform(centred), atol=2e-3
        )


@pytest.mark.filterwarnings("ignore:Heywood", "ignore:Components")
@pytest.mark.parametrize("model", [*(cls(2) for cls in MODELS), ppl.FactorMixture(3, 2, n_init=2)], ids=repr)
@pytest.mark.parametrize("case", ["one row", "duplicates", "constant column", "no noise", "no noise, gaps"])
def test_degenerate_tables_give_a_valid_model(model, case):
    X = {
        "one row": simulate(1),
        "duplicates": simulate(2).repeat(30, 0),
        "constant column": np.column_stack([simulate(), np.full(300, 0.1)]),
        "no noise": simulate(noise=0),
        "no noise, gaps": simulate(noise=0, gaps=0.1),
    }[case]
    model.set_params(random_state=0).fit(X)
    assert np.isfinite(model.score_samples(np.vstack([X, model.sample(20)]))).all()
    assert np.isfinite(model.transform(X)).all()
    if case == "no noise, gaps":
        np.testing.assert_allclose(model.impute(X), simulate(noise=0), atol=0.05)


@pytest.mark.parametrize("model", [*(cls(2) for cls in MODELS), ppl.FactorMixture(2, 2, n_init=1)], ids=repr)
@pytest.mark.parametrize("gaps", [0, 0.1])
def test_wide_data_form_no_matrix_of_columns_and_keep_their_variance(model, gaps):
    X = simulate(30, 3000, gaps=gaps)
    with torch.profiler.profile(profile_memory=True) as seen:
        tracemalloc.start()
        model.set_params(random_state=0, tol=0, max_iter=4).fit(X)
        model.impute(X, n_draws=1), model.transform(X), model.score(X)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert max(peak, *(event.cpu_memory_usage for event in seen.events())) < 3000**2 * 8 / 4
    assert model.sample(500).var(0).mean() == pytest.approx(np.nanvar(X, 0).mean(), rel=0.15)


def test_a_mixture_separates_planes_that_cross():
    X, z = np.vstack([simulate(150, 70, seed=1), simulate(150, 70, seed=2)]), np.arange(300) // 150
    assert adjusted_rand_score(z, ppl.FactorMixture(2, 2, random_state=0).fit(X).predict(X)) == 1


def test_aligned_loadings_mix_and_get_intervals():
    model = ppl.FactorAnalysis(3, rotation="oblimin").fit(ABILITIES)
    result = model.posterior(ABILITIES, draws=500, random_state=0)
    assert az.rhat(result, var_names=["loadings"])["loadings"].max() <= 1.01
    for name, fitted in {"loadings": model.components_.T, "factor_correlations": model.factor_correlations_}.items():
        low, high = np.quantile(result.posterior[name], [0.05, 0.95], axis=(0, 1))
        assert ((low <= fitted + 1e-9) & (fitted - 1e-9 <= high) & (high - low < 0.45)).all()


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_the_three_samplers_agree():
    X = simulate(60, 7, gaps=0.1)
    model = ppl.PPCA(2).fit(np.vstack([X, X[:10]]))
    gibbs, nuts, svi = (
        model.posterior(np.vstack([X, X[:10]]), method, chains, draws, random_state=0).posterior
        for method, chains, draws in [("gibbs", 4, 500), ("nuts", 1, 300), ("svi", 1, 1000)]
    )
    for name in ("means", "loadings", "noise_variance"):
        mean, sd = gibbs[name].mean(["chain", "draw"]), gibbs[name].std(["chain", "draw"])
        for other in (nuts, svi):
            assert (abs(other[name].mean(["chain", "draw"]) - mean) < 0.3 * sd).all()
            np.testing.assert_allclose(other[name].std(["chain", "draw"]), sd, rtol=0.25)


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_many_columns_do_not_inflate_the_posterior():
    X = simulate(50, 200, 1, noise=0.1)
    model = ppl.PPCA(1).fit(X)
    lengths = (model.posterior(X, draws=100, random_state=0).posterior["loadings"].values ** 2).sum((2, 3))
    # With the direction known, the squared length is the sum of squares over a chi-square on n - 2 degrees of freedom.
    assert lengths.mean() == pytest.approx((model.components_**2).sum() * 50 / 46, rel=0.05)


def test_bad_options_are_named():
    for model, message in [
        (ppl.PCA(10), "10 factors.*9 feature"),
        (ppl.PPCA(0.5), "n_components must be a whole number"),
        (ppl.PPCA("mle"), "bic"),
        (ppl.FactorAnalysis(2, rotation="quartimax"), "rotation must be one of"),
        (ppl.FactorMixture(2, 0), "n_factors"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.fit(ABILITIES)
    with pytest.raises(ValueError, match="no degree of freedom"):
        ppl.FactorAnalysis(1).fit(three := ABILITIES.iloc[:, :3]).likelihood_ratio_test(three)
    with pytest.raises(ValueError, match="orthonormal"):
        ppl.PCA.from_params([0, 0], [[1, 1]], [2], 1)


def test_figures_show_the_fit():
    model = ppl.FactorAnalysis(3, rotation="varimax").fit(ABILITIES)
    data, _, chance = (line.get_ydata() for line in model.plot_scree(ABILITIES).axes[0].lines)
    np.testing.assert_allclose(data, np.linalg.eigvalsh(ABILITIES.corr())[::-1])
    assert (data > chance).sum() == 3
    np.testing.assert_allclose(model.plot_loadings().axes[0].images[0].get_array(), model.loadings_)
    ax = model.plot_biplot(ABILITIES, hue=ABILITIES["visual"] > 5).axes[0]
    assert sum(len(dots.get_offsets()) for dots in ax.collections) == len(ABILITIES)
    assert set(ABILITIES.columns) <= {label.get_text() for label in ax.texts}


def test_gaps_do_not_change_the_axes_that_a_share_needs():
    assert [ppl.PCA(0.9).fit(simulate(500, 30, 3, gaps, noise=0.3)).n_components_ for gaps in (0, 0.2, 0.4)] == [3] * 3


def test_pca_keeps_small_variances_beside_huge_ones():
    X = simulate(d=4) * [1e6, 1, 1, 1]
    expected = linalg.svdvals(X - X.mean(0)) ** 2 / len(X)
    np.testing.assert_allclose(ppl.PCA().fit(X).explained_variance_, expected, rtol=1e-2)


@pytest.mark.parametrize("rotation", [None, "varimax", "promax", "oblimin"])
def test_a_model_is_rebuilt_from_its_attributes(rotation):
    model = ppl.FactorAnalysis(3, rotation=rotation).fit(ABILITIES)
    known = model.mean_, model.components_, model.noise_variance_, model.factor_correlations_
    again = ppl.FactorAnalysis.from_params(*known, rotation=rotation)
    np.testing.assert_allclose(again.get_covariance(), model.get_covariance(), atol=1e-10)
    np.testing.assert_allclose(again.components_, model.components_, atol=1e-6)


@pytest.mark.parametrize("model", [ppl.PCA(2), ppl.FactorMixture(2, n_init=1)], ids=repr)
def test_codes_are_matched_by_name(model):
    codes = model.fit(ABILITIES).transform(ABILITIES)
    pd.testing.assert_frame_equal(model.inverse_transform(codes.iloc[:, ::-1]), model.inverse_transform(codes))


@pytest.mark.filterwarnings("ignore:Heywood")
def test_the_test_names_a_redundant_column():
    X = ABILITIES.assign(total=ABILITIES.sum(axis=1))
    with pytest.raises(ValueError, match=r"\['total'\] are constant or follow"):
        ppl.FactorAnalysis(2).fit(X).likelihood_ratio_test(X)


def test_plotting_wide_data_simulates_few_rows():
    model = ppl.PCA(2).fit(X := simulate(20, 5000))
    tracemalloc.start()
    model.plot(X, columns=[0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1e8


@pytest.mark.filterwarnings("ignore")
def test_gibbs_survives_factor_components_that_are_all_but_empty(monkeypatch):
    monkeypatch.setattr("ppl_models.inference.gibbs._MOST_THINNING", 1)
    X = np.random.default_rng(0).normal(size=(40, 8))
    model = ppl.FactorMixture(6, 2, n_init=1, max_iter=12, tol=0, random_state=0).fit(X)
    result = model.posterior(X, "gibbs", chains=16, draws=200, random_state=0)
    assert np.isfinite(result.log_likelihood["x"].values).all()
