"""What every model promises."""

import pickle
import random
import threading
import warnings
from copy import deepcopy

import numpy as np
import pandas as pd
import pyro
import pytest
import torch
from pyro.infer import MCMC, NUTS, SVI, Predictive, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from scipy import stats
from sklearn.exceptions import ConvergenceWarning, NotFittedError
from zoo import CASES, COMPOSITE_CASES, EM_CASES, NEURAL_CASES, fitted, new, story_results, whole_space

import ppl_models as ppl

with_priors = pytest.mark.only(
    [name for name in CASES if name not in [*NEURAL_CASES, "Warped"]]
)  # over their parameters
by_em = pytest.mark.only(EM_CASES)
ELBO = TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)


def pytest_generate_tests(metafunc):
    only = metafunc.definition.get_closest_marker("only")
    metafunc.parametrize("name", only.args[0] if only else CASES)


def slack(name, exact, estimated):
    return exact if name not in ("VAE", "RNADE", *COMPOSITE_CASES) else estimated


def probabilities(model):
    space, volume = whole_space(model)
    return space, np.exp(model.score_samples(space)) * volume


def test_probabilities_sum_to_one(name):
    assert probabilities(fitted(name))[1].sum() == pytest.approx(1, abs=slack(name, 1e-6, 0.005))


def test_a_gap_is_summed_out(name):
    model = fitted(name)
    (space, mass), first = probabilities(model), model.schema_.columns[0]
    marginal = pd.Series(mass).groupby(space[first.name]).sum()
    rows = pd.DataFrame({first.name: marginal.index}).reindex(columns=space.columns)
    step = np.diff(marginal.index)[0] if first.kind == "real" else 1
    np.testing.assert_allclose(np.exp(model.score_samples(rows)) * step, marginal, atol=slack(name, 1e-7, 0.02))


@with_priors
def test_fast_score_equals_pyros_enumeration_of_the_story(name):
    model, X = fitted(name), CASES[name].data()[:25]
    x = model.to_tensor(X)

    def log_joint(rows):  # where the story has a continuous code, this is exact only if the guide for it is
        return -ELBO.loss(model.model_, model.guide_, rows)

    log_prior = log_joint(torch.full_like(x[:1], torch.nan))
    np.testing.assert_allclose([log_joint(row[None]) - log_prior for row in x], model.score_samples(X), atol=1e-8)


@by_em
def test_em_climbs_the_storys_log_joint(name):
    """Between two fits, EM's objective changes by what Pyro computes from the story, prior included."""
    X = CASES[name].data()
    fits = [new(name, n_init=1, max_iter=passes, tol=0).fit(X) for passes in (1, 2, 3)]
    joints = [-ELBO.loss(fit.model_, fit.guide_, fit.to_tensor(X)) for fit in fits[:2]]
    assert joints[1] - joints[0] == pytest.approx(len(X) * np.diff(fits[2].history_)[1], abs=1e-7)


@by_em
def test_em_ends_where_the_story_has_no_slope(name):
    X = CASES[name].data()
    model = new(name, tol=1e-13).fit(X)
    x = model.to_tensor(X)
    code = pyro.poutine.trace(model.guide_).get_trace(x).nodes.get("z")
    if code is None:
        ELBO.differentiable_loss(model.model_, model.guide_, x).backward()
    else:  # the log joint is quadratic in the code, so two points give its mean
        for side in (-1, 1):
            story = pyro.condition(model.model_, {"z": (code["fn"].mean + side * code["fn"].stddev).detach()})
            ELBO.differentiable_loss(story, pyro.poutine.block(model.guide_, hide=["z"]), x).backward()
    slopes = [
        value.grad.abs().max() for _, value in pyro.get_param_store().named_parameters() if value.grad is not None
    ]
    assert max(slopes) < 1e-3


def test_samples_match_the_density(name):
    model = fitted(name)
    (space, mass), drawn = probabilities(model), model.sample(40_000, random_state=1)
    features = [lambda rows: model.score_samples(rows)]
    features += [lambda rows, j=j: model.to_tensor(rows)[:, j].numpy() for j in range(space.shape[1])]
    features += [lambda rows: model.to_tensor(rows).prod(1).numpy()]
    for feature in features:
        values = feature(drawn)
        assert abs(values.mean() - mass @ feature(space)) < 4.5 * stats.sem(values)


def test_conditionals_match_the_density(name):
    model = fitted(name)
    (space, mass), (first, *others) = probabilities(model), model.schema_.columns
    value = space[first.name].iloc[len(space) * 4 // 9]
    chosen = (space[first.name] == value).to_numpy()
    conditional = mass[chosen] / mass[chosen].sum()
    drawn = model.sample(20_000, given={first.name: value}, random_state=2)
    filled = model.impute(pd.DataFrame({first.name: [value]}).reindex(columns=space.columns)).iloc[0]
    assert (drawn[first.name] == value).all()
    for j, column in enumerate(others, 1):
        grid, values = (model.to_tensor(rows)[:, j].numpy() for rows in (space[chosen], drawn))
        for power in (1, 2):
            assert abs((values**power).mean() - conditional @ grid**power) < 4.5 * stats.sem(values**power)
        if column.categories:
            assert filled[column.name] == column.categories[np.bincount(grid.astype(int), conditional).argmax()]
        else:
            assert filled[column.name] == pytest.approx(
                conditional @ grid, abs=slack(name, 1e-4, 0.4) + 0.5 * (column.kind == "integer")
            )


def test_denoising_is_the_posterior_over_the_clean_row(name):
    model, noisy = fitted(name), CASES[name].data()[:12]
    (space, mass), columns = probabilities(model), model.schema_.columns
    noise = {column.name: 0.3 if column.categories else 4.0 for column in columns if column.kind != "count"}
    grid, clean = model.to_tensor(space).numpy(), model.to_tensor(model.denoise(noisy.dropna(), noise))
    gappy = model.denoise(noisy, noise)
    pd.testing.assert_frame_equal(gappy.loc[noisy.dropna().index], model.denoise(noisy.dropna(), noise))
    assert not clean.isnan().any()
    for row, (_, result) in zip(model.to_tensor(noisy).numpy(), gappy.iterrows()):
        posterior = mass.copy()
        for column, cell, values in zip(columns, row, grid.T):
            if column.categories and not np.isnan(cell):
                posterior *= np.where(values == cell, 0.7, 0.3 / (len(column.categories) - 1))
            elif not np.isnan(cell):
                posterior *= stats.norm.pdf(cell, values, 4.0) if column.kind != "count" else values == cell
        for column, values in zip(columns, grid.T):
            if column.categories:
                assert result[column.name] == column.categories[np.bincount(values.astype(int), posterior).argmax()]
            else:
                assert result[column.name] == pytest.approx(
                    np.average(values, weights=posterior), abs=slack(name, 1e-3, 0.4) + 0.5 * (column.kind == "integer")
                )


@pytest.mark.parametrize("prior", ["weak", None])
@pytest.mark.parametrize("tol", [0, 1e-10])
@by_em
def test_em_never_lowers_its_objective(name, prior, tol):
    passes = 5000 if tol else 40
    if name.startswith("Factor") and prior is None and tol:  # a noise variance creeps towards zero without end
        passes = 300
        warnings.simplefilter("ignore")
    for seed in range(3):
        X = CASES[name].data(gaps=0.3, seed=seed)
        model = new(name, prior=prior, n_init=1, tol=tol, max_iter=passes, random_state=seed).fit(X)
        assert np.diff(model.history_).min() > -1e-12
        assert model.n_iter_ == len(model.history_) == (model.n_iter_ if tol else 40)
        if prior is None:
            assert model.history_[-1] - 1e-12 <= model.score(X) < model.history_[-1] + 1e-2


@by_em
def test_em_and_svi_agree(name):
    X = CASES[name].data()
    svi = new(name, method="svi").fit(X)
    assert svi.converged_
    np.testing.assert_allclose(svi.score_samples(X), fitted(name).score_samples(X), atol=0.01)


def test_stock_svi_trains_the_guide_and_leaves_the_model_alone(name):
    model, X = deepcopy(fitted(name)), CASES[name].data(seed=1)[:60]
    before, x = model.score_samples(X), model.to_tensor(X)
    svi = SVI(model.model_, model.guide_, pyro.optim.Adam({"lr": 0.02}), ELBO)
    losses = [svi.step(x) for _ in range(20)]
    assert losses[-1] < losses[0] - 0.05
    np.testing.assert_array_equal(model.score_samples(X), before)


@pytest.mark.parametrize("parallel", [False, True])
def test_stock_predictive_simulates_from_the_fit(name, parallel):
    model = fitted(name)
    if parallel and name not in EM_CASES:
        pytest.skip("this story takes one setting of its parameters at a time")
    predictive = Predictive(model.model_, guide=model.guide_, num_samples=3)
    if parallel:
        values = {site: value[:, None] for site, value in Predictive(model.guide_, num_samples=3)().items()}
        predictive = Predictive(model.model_, values, parallel=True)
    found = predictive(n=2000)
    draws = found.get("row", found.get("x"))
    draws = torch.stack([found[column] for column in CASES[name].columns], -1) if draws is None else draws
    assert draws.shape == (3, 2000, len(model.schema_.columns))
    rows, own = draws.flatten(end_dim=1).numpy(), model.to_tensor(model.sample(6000, random_state=0)).numpy()
    assert stats.ttest_ind(rows, own).pvalue.min() > 1e-4


@with_priors
def test_stock_autoguides_and_mcmc_run_on_the_story(name):
    model = fitted(name)
    x = model.to_tensor(CASES[name].data()[:30])
    sites = list(model.guide_(x))
    sites += ["z"] * ("z" in pyro.poutine.trace(model.guide_).get_trace(x))
    svi = SVI(model.model_, AutoNormal(pyro.poutine.block(model.model_, expose=sites)), pyro.optim.Adam({}), ELBO)
    assert np.isfinite(svi.step(x))
    mcmc = MCMC(NUTS(model.model_, max_tree_depth=2), 3, warmup_steps=3, disable_progbar=True)
    mcmc.run(x)
    assert sorted(mcmc.get_samples()) == sorted(sites)


def test_sampling_runs_the_story(name, monkeypatch):
    model = fitted(name)
    calls = story_results(model, monkeypatch)
    drawn = model.sample(7, random_state=0)
    torch.testing.assert_close(model.to_tensor(drawn), calls[0])


def test_save_and_load(name, tmp_path):
    model, X = fitted(name), CASES[name].data(seed=1)
    model.save(tmp_path / "model.ppl")
    code = {option: value for option, value in model.get_params().items() if callable(value)}
    for copy in (ppl.load(tmp_path / "model.ppl", **code), pickle.loads(pickle.dumps(model))):
        assert (repr(copy.set_params(**code)), copy.schema_) == (repr(model), model.schema_)
        assert (copy.converged_, copy.n_iter_, copy.n_parameters_) == (
            model.converged_,
            model.n_iter_,
            model.n_parameters_,
        )
        np.testing.assert_array_equal(copy.score_samples(X), model.score_samples(X))
        np.testing.assert_array_equal(copy.anomaly_pvalues(X), model.anomaly_pvalues(X))
        pd.testing.assert_frame_equal(copy.sample(5, random_state=3), model.sample(5, random_state=3))
        pd.testing.assert_frame_equal(copy.summary(), model.summary())
        x = model.to_tensor(X)
        losses = [torch.manual_seed(0) and ELBO.loss(one.model_, one.guide_, x) for one in (copy, model)]
        assert losses[0] == pytest.approx(losses[1])


def test_isolation(name):
    X = CASES[name].data()
    pyro.param("mine", torch.ones(2))
    state = torch.get_rng_state(), np.random.get_state()[1].copy(), random.getstate(), torch.get_num_threads()

    def job(seed):
        model = new(
            name, max_iter=8, tol=0, n_init=1, random_state=seed, **{"method": "svi"} if name in EM_CASES else {}
        ).fit(X)
        return model.score_samples(X), model.to_tensor(model.sample(20)).numpy()

    with pyro.poutine.trace() as seen:
        alone = [job(seed) for seed in (1, 2)]
    together = {}
    threads = [threading.Thread(target=lambda seed=seed: together.update({seed: job(seed)})) for seed in (1, 2)]
    for action in (threading.Thread.start, threading.Thread.join):
        list(map(action, threads))
    np.testing.assert_equal([together[1], together[2]], alone)
    assert not seen.trace.nodes
    assert list(pyro.get_param_store().keys()) == ["mine"]
    assert torch.equal(state[0], torch.get_rng_state())
    np.testing.assert_array_equal(state[1], np.random.get_state()[1])
    assert state[2:] == (random.getstate(), torch.get_num_threads())


@with_priors
def test_two_guides_share_a_parameter_store(name):
    models = [fitted(name), new(name).fit(CASES[name].data(seed=1))]
    values = [next(iter(model.guide_().values())) for model in models]
    assert not torch.allclose(*values)


def test_seeds(name):
    X = CASES[name].data()
    first, second = new(name).fit(X), new(name).fit(X)
    np.testing.assert_array_equal(first.score_samples(X), second.score_samples(X))
    drawn = first.sample(50)
    pd.testing.assert_frame_equal(drawn, second.sample(50))
    assert not drawn.equals(first.sample(50))
    pd.testing.assert_frame_equal(first.sample(50, random_state=4), first.sample(50, random_state=4))


def test_many_small_samples_are_one_large_one(name):
    model = deepcopy(fitted(name))
    rows = model.to_tensor(pd.concat([model.sample(3) for _ in range(150)])).numpy()
    assert stats.ttest_ind(rows, model.to_tensor(model.sample(3000, random_state=0))).pvalue.min() > 1e-4
    assert model.schema_.is_discrete or len(np.unique(rows, axis=0)) == len(rows)


def test_a_rows_score_depends_on_that_row_alone(name):
    model, X = fitted(name), CASES[name].data(gaps=0.4, seed=2)[:70]
    scores = model.score_samples(X)
    np.testing.assert_allclose([model.score_samples(X[i : i + 1])[0] for i in range(70)], scores, atol=1e-13)
    assert model.score_samples(X[:1].map(lambda _: None)).tolist() == [0]
    assert model.score_samples(X[:0]).shape == (0,)


def test_impute_changes_nothing_but_the_gaps(name):
    model, X = fitted(name), CASES[name].data(seed=3).assign(note="kept")
    before = X.copy()
    copies = model.impute(X, n_draws=2)
    for filled in [model.impute(X), *copies]:
        assert not filled.isna().any().any()
        pd.testing.assert_frame_equal(filled.where(X.notna()), X)
    assert not copies[0].equals(copies[1])
    pd.testing.assert_frame_equal(X, before)


def test_weights_are_repeats(name):
    X = CASES[name].data()[:120]
    counts = np.random.default_rng(0).integers(4, size=len(X))
    weighted, repeated = new(name).fit(X, sample_weight=counts), new(name).fit(X.loc[X.index.repeat(counts)])
    np.testing.assert_allclose(weighted.score_samples(X), repeated.score_samples(X), atol=1e-10)
    assert weighted.bic(X, sample_weight=counts) == pytest.approx(repeated.bic(X.loc[X.index.repeat(counts)]))


def test_the_iteration_cap_warns(name):
    with pytest.warns(ConvergenceWarning, match="max_iter=1"):
        assert not new(name, max_iter=1, tol=1e-6).fit(CASES[name].data()).converged_


def test_a_failed_fit_loses_nothing(name):
    X = CASES[name].data()
    model = new(name)
    with pytest.raises(NotFittedError):
        model.sample(1)
    before = model.fit(X).score_samples(X)
    with pytest.raises(ValueError, match=r"no observed value|lacks the columns"):
        model.fit(X.iloc[:, 1:].assign(extra=np.nan))
    np.testing.assert_array_equal(model.score_samples(X), before)


@pytest.mark.only([name for name in CASES if name not in COMPOSITE_CASES])
def test_free_parameters_are_counted(name):
    model = fitted(name)
    if name in NEURAL_CASES:
        ELBO.loss(model.model_, model.guide_, model.to_tensor(model.sample(2)))
    else:
        model.guide_()
    assert model.n_parameters_ == sum(value.numel() for value in pyro.get_param_store().values())


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
@by_em
def test_the_posterior_has_every_group_and_surrounds_the_fit(name):
    model, X = fitted(name), CASES[name].data()
    result = model.posterior(X, chains=2, draws=200, random_state=0)
    for quantity, (mode, _) in model._variables(model.params_).items():
        draws = result.posterior[quantity].values
        assert (np.abs(draws.mean((0, 1)) - mode) <= draws.std((0, 1)) + 1e-12).all()
        assert result.prior[quantity].shape[2:] == mode.shape
    assert result.sample_stats["lp"].shape == (2, 200)
    assert result.log_likelihood["x"].coords["row"].values.tolist() == X.index.tolist()
    # The mean deviance exceeds the deviance at the mode by about the number of parameters.
    deviance = -2 * result.log_likelihood["x"].values.sum(-1).mean()
    assert deviance + 2 * model.score_samples(X).sum() == pytest.approx(model.n_parameters_, rel=0.3)
    observed, replicas = result.observed_data["x"], result.posterior_predictive["x"]
    assert observed.coords["column"].values.tolist() == list(X.columns)
    assert (abs(replicas.mean(["chain", "draw", "row"]) - observed.mean("row")) < 0.15 * observed.std("row")).all()
    assert result.prior_predictive["x"].shape[2:] == X.shape


def test_figures(name):
    model = fitted(name)
    labels = {ax.get_xlabel() for ax in model.plot(CASES[name].data()).axes}
    assert labels == set(CASES[name].columns)
    texts = {text.get_text() for text in model.graph().axes[0].texts}
    assert (
        set(
            CASES[name].columns
            if name.endswith("Network")
            else ["x", "rows", *([] if name in NEURAL_CASES else model.guide_())]
        )
        <= texts
    )
