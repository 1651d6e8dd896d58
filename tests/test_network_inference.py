"""The junction tree against brute force, and the samplers against the junction tree."""

import itertools

import numpy as np
import pandas as pd
import pytest
from nets import agrees, asia, every_state, random_bayesian, random_markov
from scipy import stats
from scipy.special import logsumexp, softmax

import ppl_models as ppl

KINDS = {
    "bayesian": random_bayesian,
    "markov": random_markov,
    "zeros": lambda seed: random_markov(seed, zeros=0.15),
    "vast": lambda seed: random_markov(seed, spread=600.0, zeros=0.05),  # beyond float64 within one table
    "steep": lambda seed: random_markov(seed, spread=25.0, factors=14),  # needs rescaling on the way
}


def check_rows(net, seed):
    (frame, logs), rng = every_state(net), np.random.default_rng(seed)
    rows = frame.iloc[rng.choice(np.flatnonzero(logs > -np.inf), 21)].reset_index(drop=True)
    rows = rows.mask(rng.random(rows.shape) < np.linspace(0, 1, 21)[:, None])
    batch, scores = net.marginals(rows), net.score_samples(rows)
    for i, cells in rows.iterrows():
        evidence = cells.dropna().to_dict()
        kept = np.where(agrees(frame, evidence), logs, -np.inf)
        posterior, found = pd.Series(softmax(kept)), net.query(evidence=evidence)
        assert net.log_partition(evidence) == pytest.approx(logsumexp(kept), abs=1e-9)
        assert scores[i] == pytest.approx(logsumexp(kept) - logsumexp(logs), abs=1e-9)
        for name in frame:
            expected = posterior.groupby(frame[name]).sum()
            np.testing.assert_allclose([list(found[name].values()), batch[name].iloc[i]], [expected] * 2, atol=1e-11)
        if i % 5 == 0:
            some = rng.choice(frame.columns, 3, replace=False).tolist()
            assert net.query(some[0], evidence)[some[0]] == pytest.approx(found[some[0]], abs=1e-11)
            expected = posterior.groupby([frame[name] for name in some]).sum()
            np.testing.assert_allclose(net.joint(some, evidence), expected, atol=1e-11)
            assert kept[agrees(frame, net.most_probable(evidence))] == pytest.approx(kept.max())


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("route", ["one tree", "a tree for each pattern"])
def test_every_answer_equals_brute_force(kind, route):
    for seed in range(4):
        net = KINDS[kind](seed)
        if route != "one tree":
            net.family_.engine.planning = 0
        check_rows(net, seed)


@pytest.mark.parametrize("kind", ["bayesian", "zeros", "vast"])
@pytest.mark.parametrize("planning", [0, 10**9])
def test_conditional_samples_match_the_joint_table(kind, planning):
    net = KINDS[kind](5)
    net.family_.engine.planning = planning
    (frame, logs), given = every_state(net), {"v2": net.most_probable()["v2"]}
    expected = 40_000 * softmax(np.where(agrees(frame, given), logs, -np.inf))
    gappy = pd.DataFrame(given, range(40_000)).reindex(columns=frame.columns)
    for drawn in net.sample(40_000, given, random_state=0), net.impute(gappy, 1, random_state=0)[0]:
        counts = drawn.astype(int).value_counts().reindex(pd.MultiIndex.from_frame(frame), fill_value=0).to_numpy()
        assert not counts[expected == 0].any()
        common = expected > 5
        assert ((counts - expected)[common] ** 2 / expected[common]).sum() < stats.chi2.isf(1e-4, common.sum())


def test_the_chest_clinic_gives_its_textbook_answer():
    net = asia()
    tub, lung = 0.01 * 0.05 + 0.99 * 0.01, 0.055
    assert net.query("either")["either"]["yes"] == pytest.approx(1 - (1 - tub) * (1 - lung))
    assert (net.n_parameters_, net.n_joint_parameters_) == (18, 255)
    assert net.markov_blanket("lung") == ["tub", "smoke", "either"]
    assert {"lung", "tub"} in map(set, net.moralise().edges_)
    assert net.moralise().query(evidence={"xray": "yes"})["lung"] == pytest.approx(
        net.query(None, {"xray": "yes"})["lung"]
    )


def test_doing_is_not_seeing():
    net = asia()
    forced = net.do({"bronc": "yes"})
    assert forced.query("smoke")["smoke"]["yes"] == pytest.approx(0.5)
    assert net.query("smoke", {"bronc": "yes"})["smoke"]["yes"] == pytest.approx(2 / 3)
    either = net.query("either")["either"]["yes"]
    assert forced.query("dysp")["dysp"]["yes"] == pytest.approx(0.9 * either + 0.8 * (1 - either))
    assert (forced.sample(20)["bronc"] == "yes").all()
    assert ("smoke", "bronc") in net.edges_


@pytest.mark.parametrize("make", [random_bayesian, lambda seed, **options: random_markov(seed, factors=3, **options)])
def test_separation_agrees_with_numerical_independence(make):
    verdicts = set()
    for seed in range(6):
        frame, logs = every_state(net := make(seed, n=5, sizes=(2, 3)))
        table = softmax(logs).reshape(frame.nunique())
        for a, b in itertools.combinations(range(5), 2):
            others = sorted({*range(5)} - {a, b})
            for given in itertools.chain(*(itertools.combinations(others, size) for size in range(4))):
                joint = table.sum(tuple({*others} - {*given}), keepdims=True)
                gap = joint * joint.sum((a, b), keepdims=True) - joint.sum(a, keepdims=True) * joint.sum(
                    b, keepdims=True
                )
                verdicts.add(verdict := net.is_separated(*frame.columns[[a, b]], list(frame.columns[list(given)])))
                assert verdict == (np.abs(gap).max() < 1e-14)
    assert verdicts == {True, False}


def test_impossible_evidence_is_an_error():
    net, evidence = asia(), {"lung": "yes", "either": "no"}
    frame = pd.DataFrame([{"lung": "no"}] * 9 + [evidence])
    for call in (
        lambda: net.query(evidence=evidence),
        lambda: net.joint(["tub", "smoke"], evidence),
        lambda: net.most_probable(evidence),
        lambda: net.sample(3, evidence),
        lambda: net.marginals(frame),
        lambda: net.impute(frame.reindex(columns=list(net.states_))),
        lambda: net.query(evidence=evidence, method="gibbs"),
    ):
        with pytest.raises(ValueError, match="probability zero"):
            call()
    assert net.log_partition(evidence) == -np.inf


def test_evidence_against_the_odds_is_not_taken_for_impossible():
    """A chain of exact copies, each with a reading that is 1,000 times likelier under the other state."""
    edges = [(f"c{i}", f"c{i + 1}") for i in range(299)] + [(f"c{i}", f"r{i}") for i in range(300)]
    tables = {f"c{i}": np.eye(2) if i else [0.5, 0.5] for i in range(300)}
    net = ppl.BayesianNetwork.from_params(edges, tables | {f"r{i}": [[0.999, 0.001], [0.0, 1.0]] for i in range(300)})
    for pinned in ("c0", "c299"):
        evidence = {f"r{i}": 1 for i in range(300)} | {pinned: 0}
        assert net.log_partition(evidence) == pytest.approx(np.log(0.5) + 300 * np.log(0.001))
        assert net.query("c150", evidence)["c150"] == pytest.approx({0: 1, 1: 0})
        np.testing.assert_allclose(net.marginals(pd.DataFrame([evidence] * 9))["c150"], [[1, 0]] * 9)


@pytest.mark.parametrize("coupling", [0.7, 900.0])
def test_a_partition_function_beyond_float64(coupling):
    chain = ppl.MarkovNetwork.ising([3000], coupling)
    assert chain.log_partition() == pytest.approx(np.log(2) + 2999 * np.logaddexp(coupling, -coupling))
    ring = ppl.MarkovNetwork.ising([9], 0.7, periodic=True)
    assert ring.log_partition() == pytest.approx(np.log((2 * np.cosh(0.7)) ** 9 + (2 * np.sinh(0.7)) ** 9))


def test_a_grid_is_swept_from_one_side():
    assert len(ppl.MarkovNetwork.ising((20, 20)).inference_cost()["largest_clique"]) <= 22


def test_a_clique_of_terabytes_is_refused_by_name():
    net = ppl.MarkovNetwork.ising((60, 60), 0.1)
    assert (net.score_kind_, net.inference_cost()["exact"]) == ("estimate", False)
    for call, advice in [(net.query, "gibbs"), (net.log_partition, "ais"), (net.most_probable, "annealing")]:
        with pytest.raises(ValueError, match=rf"clique of at least \d+ variables.*cells, \[\d+, .*method='{advice}'"):
            call()
    evidence = {v: 1 for v in range(3600) if v != 61}
    assert net.query(61, evidence)[61][1] == pytest.approx(1 / (1 + np.exp(-0.8)))
    X = pd.DataFrame(np.random.default_rng(0).integers(4, size=(50, 21)))
    with pytest.raises(ValueError, match=r"table over \[1, 2, .*4.4e\+12 entries"):
        ppl.BayesianNetwork([(parent, 0) for parent in range(1, 21)]).fit(X)


def test_estimates_are_within_their_errors():
    net = ppl.MarkovNetwork.ising((6, 6), 0.35, np.random.default_rng(0).normal(0, 0.3, (6, 6)))
    evidence = {0: 1, 20: -1}
    exact, found = net.query(evidence=evidence), net.query(evidence=evidence, method="gibbs")
    assert found[20][-1] == pytest.approx(1)
    z = np.array([(found[v][1] - exact[v][1]) / found[v][1].error for v in exact if v not in evidence])
    assert np.abs(z).max() < 4.5
    assert 0.2 < z.std() < 2
    total = net.log_partition(evidence, method="ais")
    assert abs(total - net.log_partition(evidence)) < 4 * total.error < 0.15
    assert "estimate" in repr(total)
    np.testing.assert_allclose(
        net.joint([3, 30], evidence, method="gibbs").astype(float), net.joint([3, 30], evidence), atol=0.03
    )
    assert net.most_probable(evidence, method="annealing") == net.most_probable(evidence)


def test_the_verbs_of_a_wide_network_are_estimates(monkeypatch, tmp_path):
    field = np.random.default_rng(1).normal(0, 0.6, (4, 4))
    exact = ppl.MarkovNetwork.ising((4, 4), 0.3, field)
    X = exact.sample(6, random_state=0).astype(float)
    X[:3, 2:] = np.nan
    scores, means = exact.score_samples(X), [own[1] - own[-1] for own in exact.query().values()]
    monkeypatch.setattr("ppl_models.kernels.plans.MOST_CELLS", 8)
    wide = ppl.MarkovNetwork.ising((4, 4), 0.3, field)
    assert wide.score_kind_ == "estimate"
    np.testing.assert_allclose(wide.score_samples(X), scores, atol=0.15)
    assert wide.score_samples(X[2:3]) == wide.score_samples(X)[2]
    np.testing.assert_allclose(wide.sample(4000, random_state=0).mean(0), means, atol=0.07)
    assert (wide.impute(X) == exact.impute(X)).mean() > 0.9
    wide.save(tmp_path / "wide.ppl")
    monkeypatch.setattr("ppl_models.inference.factor_chains.Chains.log_sum", None)
    np.testing.assert_array_equal(ppl.load(tmp_path / "wide.ppl").score_samples(X[3:]), wide.score_samples(X[3:]))
    with pytest.raises(ValueError, match="SVI and NUTS"):
        wide.posterior(X)


def test_mistakes_in_a_question_are_named():
    net = asia()
    for call, message in [
        (lambda: net.query("lungs"), "no variable 'lungs'"),
        (lambda: net.query(evidence={"lung": "Yes"}), "'lung' has no state 'Yes'"),
        (lambda: net.marginals(pd.DataFrame({"smokes": ["yes"]})), "no variable 'smokes'"),
        (lambda: net.query(method="ais"), "method must be one of"),
        (lambda: ppl.BayesianNetwork.from_params([(0, 1), (1, 0)], {0: np.eye(2), 1: np.eye(2)}), "cycle: . -> . -> ."),
        (lambda: ppl.BayesianNetwork.from_params([(0, 1)], {0: [0.5, 0.5], 1: [0.5, 0.5]}), r"shape \(2, 2\)"),
        (lambda: ppl.MarkovNetwork.from_params([(0,), (0,)], [[1, 2], [1, 2, 3]]), "2 states in one table, but 3"),
        (lambda: ppl.MarkovNetwork.from_params([(0,)], [[1, -2]]), "negative"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
    assert net.query(evidence={"lung": None, "tub": np.nan}) == net.query()
