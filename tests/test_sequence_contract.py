"""What every sequence model promises. The reference is a textbook story that takes one step at a time."""

import itertools
import pickle

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, TraceEnum_ELBO
from scipy import stats
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from sklearn.model_selection import GridSearchCV, KFold
from zoo import SEQUENCE_CASES, fitted, new, story_results

import ppl_models as ppl

pytestmark = pytest.mark.parametrize("name", SEQUENCE_CASES)
ELBO = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)


def data(name, **options):
    return SEQUENCE_CASES[name].data(**options)


def joint_gaussian(model, length):
    """The mean and covariance of an AR's first steps, flattened, by unrolling its recursion."""
    d, p = len(model.schema_.columns), model.order
    lagged, spread = model.coef_.reshape(p, d, d), np.linalg.cholesky(np.reshape(model.noise_variance_, (d, d)))
    means, mixing = np.zeros((length, d)), np.zeros((length, d, length, d))
    for t in range(length):
        if t < p:
            means[t], mixing[t, :, t] = model.family_.prior["mean"], np.diag(model.family_.prior["scale"])
        else:
            means[t] = model.intercept_ + sum(lagged[lag] @ means[t - 1 - lag] for lag in range(p))
            mixing[t] = sum(np.tensordot(lagged[lag], mixing[t - 1 - lag], 1) for lag in range(p))
            mixing[t, :, t] = spread
    mixing = mixing.reshape(length * d, -1)
    return means.ravel(), mixing @ mixing.T


def stepwise_score(model, x):
    """log p(observed cells of x), for x of shape (steps, columns)."""
    if isinstance(model, ppl.AR):
        (mean, covariance), seen = joint_gaussian(model, len(x)), ~x.isnan().numpy().ravel()
        cells = x.numpy().ravel()[seen]
        return stats.multivariate_normal.logpdf(cells, mean[seen], covariance[seen][:, seen]) if seen.any() else 0
    start, moves = torch.tensor(model.startprob_), torch.tensor(model.transmat_)

    def hidden_story():
        for t in pyro.markov(range(len(x))):
            z = pyro.sample(f"z{t}", dist.Categorical(moves[z] if t else start), infer={"enumerate": "parallel"})  # noqa: F821
            pyro.sample(f"x{t}", model.family_.component.distribution(model.params_, z), obs=x[t])

    if isinstance(model, ppl.HMM):
        return -TraceEnum_ELBO(max_plate_nesting=0).loss(hidden_story, lambda: None)
    k, total = model.order, 0.0
    cells = [*x[:, 0].tolist(), *[np.nan] * k][: max(len(x), k)]
    for path in itertools.product(*(range(moves.shape[-1]) if np.isnan(c) else [int(c)] for c in cells)):
        tables = [moves if model.homogeneous else moves[t - k] for t in range(k, len(path))]
        total += start[path[:k]] * np.prod([table[path[t : t + k + 1]] for t, table in enumerate(tables)])
    return np.log(float(total))


def short(name, gaps=0.3, seed=1):
    return data(name, lengths=(1, 2, 3, 7, 6, 5), gaps=gaps, seed=seed)


def test_scores_equal_the_stepwise_story_and_ours(name):
    model, X = fitted(name), short(name)
    scores, x = model.score_samples(X), model.to_tensor(X)
    np.testing.assert_allclose(scores, [stepwise_score(model, own[: len(s)]) for own, s in zip(x, X)], atol=1e-8)
    log_prior = -ELBO.loss(model.model_, model.guide_, torch.full_like(x, torch.nan))
    np.testing.assert_allclose(
        [-ELBO.loss(model.model_, model.guide_, own[None]) - log_prior for own in x], scores, atol=1e-8
    )


def test_a_score_depends_on_that_sequence_alone_and_not_on_padding(name):
    model, X = fitted(name), short(name)
    scores = model.score_samples(X)
    np.testing.assert_allclose([model.score_samples(one)[0] for one in X], scores, atol=1e-12)
    np.testing.assert_allclose(
        model.score_samples([one.reset_index(drop=True).reindex(range(9)) for one in X]), scores, atol=1e-12
    )
    assert model.score_samples(X[3].map(lambda _: None)).tolist() == [0]


def last_step_grid(model, before):
    """``before`` followed by every value of its first column, and the width of one value."""
    column, frame = model.schema_.columns[0], pd.DataFrame(before).reset_index(drop=True)
    values, step = (
        np.linspace(100, 250, 301, retstep=True) if column.kind == "real" else (column.categories or range(30), 1)
    )
    grid = [pd.concat([frame, pd.DataFrame({column.name: [value]})], ignore_index=True) for value in values]
    return np.array(values), grid, step


def test_the_forecast_is_the_ratio_of_scores_and_sums_to_one(name):
    model, before = fitted(name), short(name)[3]
    (values, grid, step), column = last_step_grid(model, before), model.schema_.columns[0]
    mass = np.exp(model.score_samples(grid) - model.score_samples(before)) * step
    assert mass.sum() == pytest.approx(1)
    outlook = model.forecast(before, 1, level=0.8)
    outlook = (outlook[column.name] if len(model.schema_.columns) > 1 else outlook).loc[1]
    if column.categories:
        np.testing.assert_allclose(outlook[list(values)], mass)
    else:
        assert outlook["mean"] == pytest.approx(mass @ values)
        bounds = values[np.searchsorted(mass.cumsum(), [0.1, 0.9])]
        np.testing.assert_allclose(outlook[["lower", "upper"]], bounds, atol=step * (column.kind == "real"))


def test_samples_match_the_forecasts(name):
    model, start = fitted(name), short(name)[2]
    blank, column = start[:1].map(lambda _: None), model.schema_.columns[0]
    for given, before in [(None, blank), (start, start)]:
        drawn = model._draw_sequences(20_000, 6, given, np.random.default_rng(0))[:, len(before) :, 0].numpy()
        outlook = model.forecast(before, drawn.shape[1])
        outlook = outlook[column.name] if len(model.schema_.columns) > 1 else outlook
        expected = outlook.to_numpy() @ np.arange(outlook.shape[1]) if column.categories else outlook["mean"]
        assert (np.abs(drawn.mean(0) - expected) < 4.5 * stats.sem(drawn)).all()


def test_a_gap_is_filled_from_both_sides(name):
    model, whole = fitted(name), pd.DataFrame(short(name, gaps=0)[3]).reset_index(drop=True)
    column, gappy = model.schema_.columns[0], whole.copy()
    gappy.loc[3] = np.nan
    values, grid, _ = last_step_grid(model, gappy[:3])
    mass = np.exp(model.score_samples([pd.concat([one, gappy[4:]]) for one in grid]))
    mass, filled = mass / mass.sum(), model.impute(gappy).loc[3, column.name]
    assert filled == (values[mass.argmax()] if column.categories else pytest.approx(mass @ values))
    x = model._read(gappy)[2]
    drawn = model._draw_gaps(x[torch.zeros(20_000, dtype=int)], np.random.default_rng(0))[3::7, 0].numpy()
    for power in (1, 2):
        expected = mass @ (np.arange(len(mass)) if column.categories else values) ** power
        assert abs((drawn**power).mean() - expected) < 4.5 * stats.sem(drawn**power)


def test_denoising_is_the_posterior_over_the_clean_step(name):
    model, noisy = fitted(name), pd.DataFrame(short(name, gaps=0)[3]).reset_index(drop=True)
    column = model.schema_.columns[0]
    if column.kind == "count":
        pd.testing.assert_frame_equal(model.denoise(noisy, 1.0), noisy, check_dtype=False)
        return
    seen = noisy.loc[6, column.name]
    noisy = noisy.assign(**{column.name: noisy[column.name].where(noisy.index == 6)})
    values = last_step_grid(model, noisy)[0]
    mass = np.exp(model.score_samples([noisy.replace({column.name: {seen: value}}) for value in values]))
    mass *= (
        np.where(values == seen, 0.55, 0.45 / (len(values) - 1))
        if column.categories
        else stats.norm.pdf(seen, values, 6)
    )
    clean = model.denoise(noisy, {column.name: 0.45 if column.categories else 6}).loc[6, column.name]
    assert clean == (values[mass.argmax()] if column.categories else pytest.approx(np.average(values, weights=mass)))


def test_em_climbs_the_storys_log_joint_to_where_it_has_no_slope(name):
    X = data(name)
    fits = [new(name, n_init=1, max_iter=passes, tol=0).fit(X) for passes in (1, 2, 3)]
    joints = [-ELBO.loss(fit.model_, fit.guide_, fit.to_tensor(X)) for fit in fits[:2]]
    assert joints[1] - joints[0] == pytest.approx(sum(map(len, X)) * np.diff(fits[2].history_)[1], abs=1e-7)
    pyro.clear_param_store()
    model = new(name, tol=1e-13).fit(X)
    ELBO.differentiable_loss(model.model_, model.guide_, model.to_tensor(X)).backward()
    assert max(value.grad.norm() for _, value in pyro.get_param_store().named_parameters()) < 1e-3
    assert model.n_parameters_ == sum(value.numel() for value in pyro.get_param_store().values())


def test_the_storys_first_and_second_derivatives_are_right(name):
    model = fitted(name)
    x, guide = model.to_tensor(short(name)), model.guide_
    start = guide.space.release(guide())
    ways = torch.randn(2, len(start), dtype=torch.float64)

    def log_joint(steps):
        sites = guide.space.constrain(start.detach() + steps @ ways)[0]
        return pyro.poutine.trace(pyro.condition(model.model_, sites)).get_trace(x).log_prob_sum()

    steps = torch.zeros(2, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(log_joint, steps, check_undefined_grad=False)
    assert torch.autograd.gradgradcheck(log_joint, steps, check_undefined_grad=False)


@pytest.mark.parametrize("prior", ["weak", None])
def test_em_never_lowers_its_objective(name, prior):
    for seed, tol in enumerate([0, 1e-7]):
        X = data(name, gaps=0.3, seed=seed)
        model = new(name, prior=prior, n_init=1, tol=tol, max_iter=5000 if tol else 30, random_state=seed).fit(X)
        assert np.diff(model.history_).min() > -1e-12
        assert tol or model.n_iter_ == 30
        if prior is None:
            assert -1e-12 <= model.score_samples(X).sum() / sum(map(len, X)) - model.history_[-1] < 1e-2


def test_em_and_svi_agree(name):
    X = data(name)
    np.testing.assert_allclose(
        new(name, method="svi").fit(X).score_samples(X), fitted(name).score_samples(X), atol=0.05
    )


def test_stock_pyro_runs_on_the_story(name):
    model, X = fitted(name), short(name)
    before, x = model.score_samples(X), model.to_tensor(X)
    svi = SVI(model.model_, model.guide_, pyro.optim.Adam({"lr": 0.02}), ELBO)
    losses = [svi.step(x) for _ in range(10)]
    assert losses[-1] < losses[0] - 0.05
    np.testing.assert_array_equal(model.score_samples(X), before)
    assert Predictive(model.model_, guide=model.guide_, num_samples=3)(n=4, length=7)["x"].shape == (3, 4, *x.shape[1:])
    mcmc = MCMC(NUTS(model.model_, max_tree_depth=2), 3, warmup_steps=3, disable_progbar=True)
    mcmc.run(x)
    assert sorted(mcmc.get_samples()) == sorted(model.guide_(x))


def test_sampling_runs_the_story(name, monkeypatch):
    model = fitted(name)
    calls = story_results(model, monkeypatch)
    drawn = model.sample(3, length=7)
    torch.testing.assert_close(model.to_tensor(drawn), calls[0])


def test_save_and_load(name, tmp_path):
    model, X = fitted(name), short(name)
    model.save(tmp_path / "model.ppl")
    for copy in (ppl.load(tmp_path / "model.ppl"), pickle.loads(pickle.dumps(model))):
        assert (type(copy), copy.get_params(), copy.schema_) == (type(model), model.get_params(), model.schema_)
        np.testing.assert_array_equal(copy.score_samples(X), model.score_samples(X))
        np.testing.assert_array_equal(copy.anomaly_pvalues(X), model.anomaly_pvalues(X))
        np.testing.assert_array_equal(copy.sample(5, random_state=3), model.sample(5, random_state=3))
        pd.testing.assert_frame_equal(copy.summary(), model.summary())


def test_seeds_and_isolation(name):
    state, X = torch.get_rng_state(), data(name)
    with pyro.poutine.trace() as seen:
        first, second = new(name).fit(X), new(name).fit(X)
        drawn = first.sample(40)
    np.testing.assert_array_equal(drawn, second.sample(40))
    assert not np.array_equal(drawn, first.sample(40))
    assert torch.equal(state, torch.get_rng_state())
    assert not seen.trace.nodes
    assert not pyro.get_param_store().keys()


def test_impute_changes_nothing_but_the_gaps(name):
    model, X = fitted(name), [pd.DataFrame(one).assign(note="kept") for one in short(name)]
    X = X if name.startswith(("HMM", "AR")) else [one.drop(columns="note") for one in X]
    for filled in [model.impute(X), *model.impute(X, n_draws=2)]:
        for one, original in zip(filled, X, strict=True):
            assert not one.isna().any().any()
            pd.testing.assert_frame_equal(
                one.where(original.notna()), original, check_dtype=original.notna().any().all()
            )


def test_weights_are_repeats(name):
    X, counts = data(name), [2, 0, 3, 1, 0]
    repeated = [one for one, count in zip(X, counts) for _ in range(count)]
    one, other = new(name, tol=1e-12).fit(X, sample_weight=counts), new(name, tol=1e-12).fit(repeated)
    np.testing.assert_allclose(one.score_samples(X), other.score_samples(X), atol=1e-3)
    assert one.bic(X, sample_weight=counts) == pytest.approx(other.bic(repeated))


def test_a_failed_fit_loses_nothing_and_the_cap_warns(name):
    X, model = data(name), new(name, max_iter=1)
    with pytest.raises(NotFittedError):
        model.score_samples(X)
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        before = model.fit(X).score_samples(X)
    with pytest.raises(ValueError, match="Sequence 1 is empty"):
        model.fit([X[2], X[2][:0]])
    np.testing.assert_array_equal(model.score_samples(X), before)


def test_a_grid_search_holds_out_whole_sequences(name):
    X = data(name, lengths=(40,) * 4)
    search = GridSearchCV(new(name), {"n_init": [2]}, cv=KFold(2), error_score="raise").fit(X)
    by_hand = [new(name, n_init=2).fit(a).score(b) for a, b in [(X[2:], X[:2]), (X[:2], X[2:])]]
    assert search.best_score_ == pytest.approx(np.mean(by_hand))


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_the_posterior_has_every_group_and_surrounds_the_fit(name):
    model, X = fitted(name), data(name)
    result = model.posterior(X, chains=2, draws=150, random_state=0)
    for quantity, (mode, _) in model._variables(model.params_).items():
        draws = result.posterior[quantity].values
        assert (np.abs(draws.mean((0, 1)) - mode) <= 1.5 * draws.std((0, 1)) + 1e-12).all()
        assert result.prior[quantity].shape[2:] == mode.shape
    assert result.log_likelihood["x"].shape == (2, 150, len(X))
    assert 0 < model.score_samples(X).sum() - result.log_likelihood["x"].values.sum(-1).mean() < model.n_parameters_
    observed, replicas = result.observed_data["x"], result.posterior_predictive["x"]
    assert (
        observed.shape
        == replicas.shape[2:]
        == result.prior_predictive["x"].shape[2:]
        == (300, len(model.schema_.columns))
    )
    assert (abs(replicas.mean(["chain", "draw", "step"]) - observed.mean("step")) < 0.3 * observed.std("step")).all()


def test_anomalies_are_calibrated_whatever_the_gaps(name):
    model, rng = fitted(name), np.random.default_rng(0)
    x = model._draw_sequences(600, 12, None, rng).numpy()
    x[:300, :6] = np.nan
    columns = {
        c.name: np.array([*c.categories, None])[np.nan_to_num(x[..., j], nan=-1).astype(int)]
        if c.categories
        else x[..., j]
        for j, c in enumerate(model.schema_.columns)
    }
    p = model.anomaly_pvalues([pd.DataFrame({key: cells[i] for key, cells in columns.items()}) for i in range(600)])
    assert 0.04 < (p[:300] < 0.1).mean() < 0.18
    assert 0.04 < (p[300:] < 0.1).mean() < 0.18


def test_figures(name):
    model, X = fitted(name), data(name)
    assert {ax.get_ylabel() for ax in model.plot(X).axes} == {"", *(column.name for column in model.schema_.columns)}
    assert "steps ahead" in {ax.get_xlabel() for ax in model.plot_forecast(X[2], 5).axes}
    figure = model.graph()
    assert {"x", "rows", *model.guide_()} <= {text.get_text() for text in figure.axes[0].texts}
    assert sum(text.get_text() == "" for text in figure.axes[0].texts) >= len(model.guide_())
