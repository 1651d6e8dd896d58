"""Fitting networks: tables, hidden nodes, structure and posteriors."""

import itertools

import networkx as nx
import numpy as np
import pandas as pd
import pyro
import pytest
from nets import asia, every_state, random_bayesian
from pyro.infer import TraceEnum_ELBO
from scipy import stats
from scipy.special import gammaln
from sklearn.base import clone
from sklearn.metrics import mutual_info_score
from zoo import CATEGORIES, table

import ppl_models as ppl


def hide(frame, share, seed=0):
    return frame.mask(np.random.default_rng(seed).random(frame.shape) < share)


def skeleton(net):
    return set(map(frozenset, net.edges_))


def test_tables_are_relative_frequencies():
    X = table(gaps=0)[CATEGORIES]
    net = ppl.BayesianNetwork([("grade", "colour"), ("coin", "colour")], prior={"concentration": 2}).fit(X)
    counts = X.value_counts(["grade", "coin", "colour"]).unstack(fill_value=0).sort_index().sort_index(axis=1) + 1
    np.testing.assert_allclose(net.tables_["colour"].reshape(8, 3), counts.div(counts.sum(axis=1), axis=0))
    assert net.parents_["colour"] == ["grade", "coin"]


def test_gaps_that_depend_on_the_data_do_not_bias_the_parent():
    X = ppl.BayesianNetwork.from_params([("A", "B")], {"A": [0.6, 0.4], "B": [[0.9, 0.1], [0.3, 0.7]]}).sample(
        4000, random_state=0
    )
    X["B"] = X["B"].mask((X["A"] == 1) & (np.random.default_rng(0).random(4000) < 0.8))
    for model in (
        ppl.BayesianNetwork([("A", "B")], prior=None),
        ppl.BayesianNetwork([("B", "A")], prior=None),
        ppl.MarkovNetwork(prior=None),
    ):
        assert model.fit(X).query("A")["A"][1] == pytest.approx(X["A"].mean(), abs=1e-4)
        assert model.query("B", {"A": 1})["B"][1] == pytest.approx(X.loc[X["A"] == 1, "B"].mean(), abs=1e-3)


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_a_hidden_parent_of_every_column_is_a_latent_class_model(tmp_path):
    X, edges = table()[CATEGORIES], [("class", name) for name in CATEGORIES]
    net = ppl.BayesianNetwork(edges, hidden={"class": ["a", "b"]}, n_init=4, random_state=0).fit(X)
    mixture = ppl.LatentClass(2, random_state=0).fit(X)
    np.testing.assert_allclose(net.score_samples(X), mixture.score_samples(X), atol=1e-3)
    np.testing.assert_allclose(np.sort(net.predict_proba(X, "class")), np.sort(mixture.predict_proba(X)), atol=1e-3)
    assert list(net.sample(3, {"class": "a"})) == CATEGORIES
    net.save(tmp_path / "net.ppl")
    assert ppl.load(tmp_path / "net.ppl").query(evidence={"class": "b"}) == net.query(evidence={"class": "b"})
    swapped = net.params_["log_probs"][None].clone()
    net.family_._relabelled(swapped[0, 0].numpy(), 4, np.array([1, 0]))
    rows = net._given(X).rows(net.to_tensor(X))
    assert net.family_.align({"log_probs": swapped}, net.params_, rows)["log_probs"][0].equal(net.params_["log_probs"])
    draws = net.posterior(X, chains=2, draws=150, random_state=0).posterior["probs"].sel(entry="class=a")
    assert float(draws.mean()) == pytest.approx(net.tables_["class"][0], abs=0.03)


def test_the_posterior_of_complete_rows_is_dirichlet():
    X = table(n=60, gaps=0)[["coin", "flag"]]
    draws = ppl.BayesianNetwork([("coin", "flag")]).fit(X).posterior(X, draws=500, random_state=0).posterior["probs"]
    flags = X.loc[X["coin"] == 1, "flag"]
    exact = stats.beta(1.5 + flags.sum(), 1.5 + (1 - flags).sum())
    assert stats.kstest(draws.sel(entry="flag=1 | coin=1").values.ravel(), exact.cdf).pvalue > 1e-3


def test_the_story_has_a_site_for_each_node_and_takes_any_number_of_gaps():
    X = pd.DataFrame(np.random.default_rng(0).integers(2, size=(30, 3)), columns=["x", "rows", "probs"])
    net = ppl.BayesianNetwork([("x", "rows")]).fit(X)
    assert {"x", "rows_", "probs_", "probs"} <= set(pyro.poutine.trace(net.model_).get_trace(n=2).nodes)
    net = random_bayesian(0, n=30, density=0.08, sizes=(2, 3))
    X, elbo = (
        hide(net.sample(20, random_state=0), 0.3),
        TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False),
    )
    losses = [elbo.loss(net.model_, net.guide_, x) for x in (net.to_tensor(X), net.to_tensor(X) * np.nan)]
    assert losses[1] - losses[0] == pytest.approx(net.score_samples(X).sum())


def test_chow_liu_is_the_best_tree():
    X = random_bayesian(3, n=6, density=0.7, sizes=(2, 3)).sample(500, random_state=0)
    pairs = nx.Graph((a, b, {"weight": mutual_info_score(X[a], X[b])}) for a, b in itertools.combinations(X, 2))
    tree = ppl.BayesianNetwork(structure="chow-liu").fit(X)
    assert skeleton(tree) == set(map(frozenset, nx.maximum_spanning_tree(pairs).edges))
    absent, present = next(iter(nx.non_edges(tree.to_networkx().to_undirected()))), tree.edges_[0]
    steered = ppl.BayesianNetwork(structure="chow-liu", required=[absent], forbidden=[present, present[::-1]]).fit(X)
    assert absent in steered.edges_
    assert frozenset(present) not in skeleton(steered)
    assert nx.is_arborescence(steered.to_networkx())


@pytest.mark.parametrize("criterion", ["bic", "bayes"])
def test_no_single_move_improves_on_hill_climbing(criterion):
    X = random_bayesian(1, n=6, density=0.6, sizes=(2, 3)).sample(800, random_state=0)

    def score(edges):
        total = 0
        for name in X:
            parents, size = [parent for parent, child in edges if child == name], X[name].nunique()
            counts = pd.crosstab([X[parent] for parent in parents] or np.zeros(len(X)), X[name]).to_numpy()
            if criterion == "bayes":
                total += (gammaln(counts + 1 / size) - gammaln(1 / size)).sum() - gammaln(counts.sum(1) + 1).sum()
                total -= len(parents) * np.log(6)
            else:
                total -= counts.sum(1) @ stats.entropy(counts, axis=1)
                total -= X[parents].nunique().prod() * (size - 1) * np.log(len(X)) / 2
        return total

    edges = set(ppl.BayesianNetwork(criterion=criterion).fit(X).edges_)
    rivals = [edges ^ {edge} for edge in itertools.permutations(X, 2)] + [edges ^ {edge, edge[::-1]} for edge in edges]
    assert max(score(own) for own in rivals if nx.is_directed_acyclic_graph(nx.DiGraph(own))) < score(edges) + 1e-6


@pytest.mark.parametrize("gaps", [0, 0.25])
def test_a_learned_network_scores_like_the_true_one(gaps):
    truth = asia()
    X, test = hide(truth.sample(5000, random_state=0), gaps), truth.sample(5000, random_state=1)
    assert ppl.BayesianNetwork(random_state=0).fit(X).score(test) > truth.score(test) - 0.025


def test_rules_steer_the_search():
    X = asia().sample(3000, random_state=0)
    forbidden = [("either", "xray"), ("xray", "either")]
    net = ppl.BayesianNetwork(required=[("dysp", "asia")], forbidden=forbidden, max_parents=1).fit(X)
    assert ("dysp", "asia") in net.edges_
    assert not set(forbidden) & set(net.edges_)
    assert max(map(len, net.parents_.values())) == 1
    for options, message in [
        ({"required": forbidden}, "required edges form a cycle"),
        ({"required": forbidden[:1], "forbidden": forbidden}, "both required and forbidden"),
        ({"edges": [("ghost", "asia")]}, "'ghost'.*hidden="),
        ({"hidden": {"ghost": 2}}, "Pass edges="),
        ({"edges": ["ab"]}, "pair"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppl.BayesianNetwork(**options).fit(X)


def test_states_keep_their_types(tmp_path):
    X = table()[["coin", "colour"]].assign(flag=table()["flag"].map({0: False, 1: True}))
    for model in (ppl.BayesianNetwork(random_state=0), ppl.MarkovNetwork()):
        model.fit(X).save(tmp_path / "net.ppl")
        found = ppl.load(tmp_path / "net.ppl").query()
        assert [list(map(type, own)) for own in found.values()] == [[int] * 2, [str] * 3, [bool] * 2]


def test_maximum_likelihood_matches_every_cliques_marginal():
    X = table(gaps=0)[CATEGORIES]
    cliques = [("coin", "colour"), ("colour", "grade"), ("grade", "flag"), ("flag", "coin")]
    net = ppl.MarkovNetwork(cliques, prior=None).fit(X)
    for clique in cliques:
        np.testing.assert_allclose(
            net.joint(clique), X.value_counts(list(clique), normalize=True).sort_index(), atol=1e-4
        )
    frame, _ = every_state(net)
    design = np.hstack([pd.get_dummies(frame[list(clique)].astype(str).agg("-".join, axis=1)) for clique in cliques])
    assert (net.method_, net.n_parameters_) == ("exact", np.linalg.matrix_rank(design) - 1)


@pytest.mark.parametrize("gaps", [0, 0.3])
def test_pseudo_likelihood_recovers_an_ising_model(gaps):
    truth = ppl.MarkovNetwork.ising((3, 3), 0.4, 0.1)
    X = hide(pd.DataFrame(truth.sample(6000, random_state=0)), gaps)
    net = ppl.MarkovNetwork(truth.edges_, method="pseudo", random_state=0).fit(X)
    couplings = [(-table * [[1, -1], [-1, 1]]).mean() for table in net.energies_]
    np.testing.assert_allclose(couplings, 0.4, atol=0.1)
    assert np.mean(couplings) == pytest.approx(0.4, abs=0.02)


def test_a_wide_network_is_fitted_by_pseudo_likelihood():
    X = np.random.default_rng(0).integers(2, size=(200, 40))
    net = ppl.MarkovNetwork().fit(X)
    assert (net.method_, net.score_kind_, net.n_parameters_) == ("pseudo", "estimate", 40 * 41 // 2)
    with pytest.raises(ValueError, match="method='pseudo'"):
        ppl.MarkovNetwork(method="exact").fit(X)


@pytest.mark.filterwarnings("ignore::ppl_models.PosteriorWarning")
def test_a_markov_networks_posterior_equals_quadrature():
    X = pd.DataFrame({"a": [0] * 4 + [1] * 16})
    result = ppl.MarkovNetwork().fit(X).posterior(X, "nuts", chains=1, draws=300, random_state=0)
    field = np.linspace(-5, 5, 2001)
    weights = np.exp(12 * field - 20 * np.logaddexp(field, -field)) * stats.norm.pdf(field, 0, 2)
    draws = result.posterior["log_potentials"].sel(entry="0: a=1").values
    assert draws.mean() == pytest.approx(np.average(field, weights=weights), abs=0.09)
    assert result.log_likelihood["x"].shape == result.posterior_predictive["x"].shape[:3] == (1, 300, 20)


def test_refitting_a_known_network_keeps_its_states():
    net, rows = asia(), asia().sample(30, random_state=0).astype(str)
    assert clone(net).fit(rows).states_ == clone(net.moralise()).fit(rows).states_ == net.states_
    with pytest.raises(ValueError, match="dtype=str"):
        net.score(rows == "yes")
