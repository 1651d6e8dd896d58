"""Small random networks, and their joint tables by brute force."""

import itertools

import numpy as np
import pandas as pd

import ppl_models as ppl


def asia():
    """The chest clinic of Lauritzen and Spiegelhalter (1988)."""

    def yes(*probs):
        return np.stack([np.array(probs), 1 - np.array(probs)], -1).reshape([2] * len(probs).bit_length())

    edges = [("asia", "tub"), ("smoke", "lung"), ("smoke", "bronc"), ("lung", "either"), ("tub", "either")]
    edges += [("either", "xray"), ("bronc", "dysp"), ("either", "dysp")]
    tables = {
        "asia": yes(0.01),
        "tub": yes(0.05, 0.01),
        "smoke": yes(0.5),
        "lung": yes(0.1, 0.01),
        "bronc": yes(0.6, 0.3),
    }
    tables |= {"either": yes(1, 1, 1, 0), "xray": yes(0.98, 0.05), "dysp": yes(0.9, 0.8, 0.7, 0.1)}
    return ppl.BayesianNetwork.from_params(edges, tables, dict.fromkeys(tables, ("yes", "no")))


def random_bayesian(seed, n=7, density=0.4, sizes=(1, 2, 2, 3, 3, 4), concentration=1.0):
    rng = np.random.default_rng(seed)
    names, size = [f"v{i}" for i in rng.permutation(n)], dict(zip(map("v{}".format, range(n)), rng.choice(sizes, n)))
    edges = [pair for pair in itertools.combinations(names, 2) if rng.random() < density]
    edges = [edges[i] for i in rng.permutation(len(edges))]
    tables = {
        name: rng.dirichlet([concentration] * own, [size[parent] for parent, child in edges if child == name])
        for name, own in size.items()
    }
    return ppl.BayesianNetwork.from_params(edges, tables)


def random_markov(seed, n=7, spread=1.0, zeros=0.0, sizes=(1, 2, 2, 3, 3, 4), factors=7):
    rng = np.random.default_rng(seed)
    size = rng.choice(sizes, n)
    scopes = [rng.choice(n, rng.integers(1, 4), replace=False) for _ in range(factors)] + [[v] for v in range(n)]
    energies = [
        np.where(rng.random(size[scope]) < zeros, np.inf, spread * rng.normal(size=size[scope])) for scope in scopes
    ]
    for table in energies:
        table.flat[0] = 0.0  # one state is always possible
    return ppl.MarkovNetwork.from_params([tuple(f"v{v}" for v in scope) for scope in scopes], energies=energies)


def every_state(net):
    """A frame of all states, and the logarithm of the product of the tables at each."""
    states = net.states_
    codes = pd.DataFrame(itertools.product(*(range(len(own)) for own in states.values())), columns=list(states))
    if isinstance(net, ppl.MarkovNetwork):
        factors = zip(net.cliques_, (-table for table in net.energies_))
    else:
        with np.errstate(divide="ignore"):
            factors = [([*net.parents_[name], name], np.log(table)) for name, table in net.tables_.items()]
    logs = sum(table[tuple(codes[name] for name in scope)] for scope, table in factors)
    return pd.DataFrame({name: np.array(own)[codes[name]] for name, own in states.items()}), logs


def agrees(frame, evidence):
    return np.all([np.ones(len(frame), bool), *(frame[name] == state for name, state in evidence.items())], 0)
