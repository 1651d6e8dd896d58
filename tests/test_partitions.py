"""Data that are larger than memory, or than one machine."""

import os
import signal
import subprocess
import sys
import tracemalloc
from functools import partial

import dask
import dask.array as da
import dask.bag as db
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster
from sklearn.base import clone
from zoo import CASES, EM_CASES, SEQUENCE_CASES, fitted, new, table

import ppl_models as ppl
from ppl_models.inference import em


@pytest.fixture(autouse=True)
def one_thread():
    with dask.config.set(scheduler="synchronous"):
        yield


def assert_same_fit(ours, theirs, tolerance=1e-8):
    assert ours.n_iter_ == theirs.n_iter_
    np.testing.assert_allclose(ours.summary(), theirs.summary(), rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("name", EM_CASES)
@pytest.mark.parametrize(("n", "gaps"), [(1500, 0.1), (70_000, 0.1), (70_000, 0)])
def test_partitions_give_the_fit_that_memory_does(name, n, gaps):
    X = table(n, gaps)[CASES[name].columns].reset_index(drop=True)
    options = {"n_init": 1} | ({"max_iter": 4, "tol": 0} if gaps else {})
    parts = dd.from_pandas(X, npartitions=3)
    tolerance = 1e-5 if "student" in name else 1e-7  # the likelihood is all but flat in a large df
    assert_same_fit(new(name, **options).fit(parts), new(name, **options).fit(X), tolerance)


@pytest.mark.parametrize("name", SEQUENCE_CASES)
def test_a_bag_of_sequences_gives_the_fit_that_a_list_does(name):
    X = SEQUENCE_CASES[name].data()
    bag, model = db.from_sequence(X, npartitions=3), partial(new, name, n_init=2, max_iter=4, tol=0)
    assert_same_fit(ours := model().fit(bag), model().fit(X))
    np.testing.assert_allclose(ours.score_samples(bag).compute(), ours.score_samples(X))
    assert ours.score(bag) == pytest.approx(ours.score(X))
    assert all(a.equals(b) for a, b in zip(ours.impute(bag).compute(), ours.impute(X), strict=True))


def test_long_sequences_and_text_in_bags():
    rng = np.random.default_rng(0)
    X = [rng.normal(size=(n, 1)) + 3 * (np.arange(n) // 50 % 2)[:, None] for n in (40_000, 5, 30_000, 900)]
    model = ppl.HMM(2, n_init=1, max_iter=3, tol=0, random_state=0)
    assert_same_fit(clone(model).fit(db.from_sequence(X, npartitions=4)), model.fit(X))
    words = ppl.MarkovChain().fit(db.from_sequence(["abab", "ba", "abc"], npartitions=3))
    assert_same_fit(words, ppl.MarkovChain().fit(["abab", "ba", "abc"]))
    assert isinstance(words.sample(4), str)
    with pytest.raises(ValueError, match="One sequence cannot be cut"):
        model.fit(da.from_array(X[0], chunks=1000))


def test_answers_stay_lazy():
    model, X, calls = fitted("Mixture"), CASES["Mixture"].data().reset_index(drop=True), []
    parts = dd.from_pandas(X, npartitions=4).map_partitions(lambda part: calls.append(1) or part, meta=X[:0])
    lazy = {verb: getattr(model, verb)(parts) for verb in ("score_samples", "impute", "predict", "anomaly_pvalues")}
    assert not calls
    for verb, found in lazy.items():
        np.testing.assert_array_equal(np.asarray(found.compute()), np.asarray(getattr(model, verb)(X)))
    assert model.bic(parts) == pytest.approx(model.bic(X))
    model, x = fitted("PCA"), CASES["PCA"].data().to_numpy()
    for verb in (model.score_samples, model.impute, model.transform):
        np.testing.assert_allclose(verb(da.from_array(x, chunks=(70, 2))).compute(), verb(x))


def test_what_one_row_alone_shows_is_found():
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"x": rng.normal(size=200_000), "label": "usual", "rare": np.nan})
    X.loc[123_457, "label"], X.loc[[7, 150_001], "rare"] = "once", [1e6 + 0.5, 1e6 + 4.5]
    model = ppl.Mixture(1, "diag").fit(dd.from_pandas(X, npartitions=7))
    assert model.categories_ == [["once", "usual"]]
    assert model.means_[0, 1] == pytest.approx(1e6 + 2.5)
    with pytest.raises(ValueError, match="'row' looks like an identifier"):
        ppl.Mixture().fit(dd.from_pandas(X.assign(row=X.index), npartitions=7))


def test_what_cannot_be_partitioned_says_so():
    x = da.zeros((10, 2))
    for call in (lambda: ppl.NADE().fit(x), lambda: ppl.GaussianMixture(2).fit(x, sample_weight=np.ones(10))):
        with pytest.raises(TypeError, match="compute"):
            call()


def peak(call):
    tracemalloc.start()
    call()
    found = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return found


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("model", [ppl.GaussianMixture(2), ppl.Mixture(2), ppl.FactorAnalysis(1)], ids=repr)
def test_working_memory_does_not_grow_with_the_rows(model, dtype, tmp_path, monkeypatch):
    monkeypatch.setattr("ppl_models.io.partitions.BLOCK_CELLS", 2**17)
    monkeypatch.setattr("ppl_models.estimator.partitioned._MOST_SCORED", 2**17)
    monkeypatch.setattr("ppl_models.kernels.spectrum._MOST_SUMMARISED", 2**12)
    X = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", dtype, (1_500_000, 3))
    X[:] = np.random.default_rng(0).normal(size=X.shape)
    X[::7, 1] = np.nan
    model.set_params(n_init=1, max_iter=2, tol=0).fit(X[:150_000])
    small, large = (peak(partial(call, X[:n])) for call in [lambda x: model.fit(x).score(x)] for n in (150_000, None))
    assert large < small + 2 * len(X)  # a quarter of one number for each row


def test_a_warped_model_and_auto_fit_take_partitions():
    X = table(80_000)[["colour", "height", "visits"]].reset_index(drop=True)
    parts, test = dd.from_pandas(X, npartitions=4), table(seed=1)[X.columns]
    model = ppl.Warped(ppl.Mixture(2, n_init=1, max_iter=10, tol=0), random_state=0)
    expected = clone(model).fit(X).score(test)
    assert model.fit(parts).score(test) == pytest.approx(expected, abs=0.02)
    assert ppl.auto_fit(parts, 8, model=model.model, progress=False).score(test) > expected - 0.05


def lopsided(n=60_000):
    """Claims are mostly zero, and the last tenth of the rows is cut into many small partitions."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame({"claim": rng.exponential(size=n) * (rng.random(n) < 0.05), "late": np.arange(n) >= 0.9 * n})
    return X, dd.from_pandas(X, npartitions=1).repartition([0, *range(int(0.9 * n), n, 600), n - 1])


def test_a_fit_to_the_sample_keeps_the_tables_proportions(monkeypatch):
    monkeypatch.setattr("ppl_models.workflow.auto._MOST_SURVEYED", 8000)
    monkeypatch.setattr("ppl_models.workflow.auto._SECONDS_A_CELL", 1e3)  # no time to read it all again
    X, parts = lopsided()
    with pytest.warns(UserWarning, match="fitted to a sample"):
        model = ppl.auto_fit(parts, 900, model=ppl.Mixture(2, n_init=2), random_state=0, progress=False)
    np.testing.assert_allclose((model.sample(20_000, random_state=0) > 0).mean(), (X > 0).mean(), atol=0.015)


def test_partitions_are_warped_as_memory_is():
    model = ppl.Warped(ppl.Mixture(1, max_iter=1, tol=0), random_state=0)
    X, parts = lopsided()
    pd.testing.assert_frame_equal(clone(model).fit(parts).summary(), model.fit(X).summary(), atol=0.02)


def test_a_lone_winner_is_not_left_to_one_start(monkeypatch):
    """The budget allows about two plain fits to all the rows. With seed 7 a single start ends 0.01 nats a row lower."""
    monkeypatch.setattr("ppl_models.workflow.auto._SECONDS_A_CELL", 0.1)
    rng = np.random.default_rng(0)
    x = rng.normal(rng.choice([0.0, 6, 12, 18], 40_000, p=[0.97, 0.01, 0.01, 0.01]))[:, None]
    best = ppl.Warped(ppl.Mixture(4), random_state=0).fit(x).score(x)
    parts, once = da.from_array(x, chunks=20_000), ppl.Mixture(4, n_init=1, max_iter=24, tol=0)
    for seed in (6, 7):
        assert ppl.auto_fit(parts, 2e5, model=once, random_state=seed, progress=False).score(x) > best - 0.002


def block(i, rows):
    rng = np.random.default_rng(i)
    return rng.normal(size=(rows, 16)) + 3.0 * (rng.random((rows, 1)) < 0.3)


def blocks(count, rows):
    return da.concatenate([da.from_delayed(dask.delayed(block)(i, rows), (rows, 16), float) for i in range(count)])


def test_a_cluster_gives_the_same_fit_even_if_a_worker_is_killed(monkeypatch):
    model = ppl.GaussianMixture(2, n_init=1, max_iter=3, tol=0, random_state=0)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        dask.config.set(scheduler=None),
        LocalCluster(**options) as cluster,
        Client(cluster) as client,
    ):
        X = blocks(6, 20_000).persist()
        expected, step, killed = clone(model).fit(X.compute()), em._step, []
        assert_same_fit(clone(model).fit(X), expected)

        def step_after_a_kill(*arguments):
            killed.append(max(client.run(os.getpid).values()))
            if len(killed) == 2:
                os.kill(killed[-1], signal.SIGKILL)
            return step(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(em, "_step", step_after_a_kill)
            assert_same_fit(clone(model).fit(X), expected)
        client.wait_for_workers(2)
        assert killed[1] not in client.run(os.getpid).values()


LIMITS = """
import resource, numpy as np, pandas as pd, pytest, ppl_models as ppl
small = ppl.GaussianMixture(2).fit(np.random.default_rng(0).normal(size=(50, 30)))
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
wide, coins = np.random.default_rng(0).normal(size=(3, 50_000)), np.eye(60, dtype=int)
for call in [
    lambda: ppl.Gaussian().fit(wide),
    lambda: ppl.GaussianMixture(10**7).fit(wide[:, :2]),
    lambda: ppl.JointTable().fit(coins),
    lambda: ppl.HMM(10**5).fit(wide[0]),
    lambda: ppl.AR(40_000).fit(wide[0]),
    lambda: ppl.MarkovChain(10**6).fit(coins.ravel()),
    lambda: ppl.BayesianNetwork([(j, 59) for j in range(59)]).fit(coins),
    lambda: ppl.RBM(10**8).fit(coins),
    lambda: ppl.MADE().fit(wide > 0),
    lambda: ppl.VAE(hidden=[8192] * 40).fit(coins),
    lambda: ppl.VAE(hidden=8192).fit(wide),
    lambda: ppl.ConditionalDensity(hidden=8192).fit(wide, [0.5, 1.5, 2.0]),
    lambda: small.posterior(wide[:, :30], draws=10**8),
    lambda: small.sample(10**13),
]:
    with pytest.raises(ValueError, match="limit|at most"):
        call()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_what_is_past_a_limit_is_refused_under_a_memory_cap():
    subprocess.run([sys.executable, "-c", LIMITS], check=True, timeout=200)


def test_kernels_run_where_no_cache_can_be_written():
    code = "import ppl_models as ppl; assert ppl.Categorical(prior=None).fit([0, 1, 1, 1]).probs_[0][1] == 0.75"
    nowhere = {"NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator", "NUMBA_CACHE_DIR": ""}
    subprocess.run([sys.executable, "-c", code], check=True, env=os.environ | nowhere)
