"""Hidden Markov models beside hmmlearn, pomegranate and dynamax, in float64.

    python benchmarks/sequences.py [fit] [verbs]

A fit is ten passes from one start, with diagonal Gaussians over two columns. Ours includes finding the start. The peers
are handed theirs, and dynamax is timed after it has compiled. A peer that would take minutes makes two passes,
scaled up.
"""

import math
import sys
from functools import partial

import numpy as np
import torch
from hmmlearn import hmm
from timing import best_time, geometric_mean, header, ms, prepare, row

import ppl_models as ppl

PASSES = 10
SHAPES = [(1, 1_000_000), (1, 10_000), (100, 1000), (10_000, 20)]
STATES = [2, 8, 24, 64]


def truth(k):
    rng = np.random.default_rng(k)
    moves = 0.8 * np.eye(k) + 0.2 * rng.dirichlet(np.ones(k), k)
    return ppl.HMM.from_params(
        np.full(k, 1 / k), moves, rng.normal(size=(k, 2)) * k**0.5, rng.uniform(0.5, 1.5, (k, 2))
    )


def as_hmmlearn(model, passes=1):
    peer = hmm.GaussianHMM(
        model.n_components, "diag", n_iter=passes, tol=-np.inf, init_params="", implementation="scaling"
    )
    peer.n_features, peer.startprob_, peer.transmat_ = 2, model.startprob_, model.transmat_
    peer.means_, peer.covars_ = model.means_, model.covariances_
    return peer


def fit_hmmlearn(start, X, passes):
    return lambda: as_hmmlearn(start, passes).fit(X.reshape(-1, 2), [X.shape[1]] * len(X))


def fit_pomegranate(start, X, passes):
    from pomegranate.distributions import Normal
    from pomegranate.hmm import DenseHMM

    def fit():
        states = [
            Normal(torch.tensor(m), torch.tensor(c), covariance_type="diag")
            for m, c in zip(start.means_, start.covariances_)
        ]
        edges, starts = torch.tensor(start.transmat_), torch.tensor(start.startprob_)
        model = DenseHMM(states, edges, starts, max_iter=passes, check_data=False).double()
        model.tol = -math.inf  # or it stops at the first pass that gains nothing
        model.fit(torch.tensor(X))

    return fit


def fit_dynamax(start, X, passes):
    import jax

    jax.config.update("jax_enable_x64", True)
    from dynamax.hidden_markov_model import DiagonalGaussianHMM

    model, data = DiagonalGaussianHMM(start.n_components, 2), jax.numpy.asarray(X)
    values = map(jax.numpy.asarray, (start.startprob_, start.transmat_, start.means_, start.covariances_**0.5))
    names = ["initial_probs", "transition_matrix", "emission_means", "emission_scale_diags"]
    first, properties = model.initialize(jax.random.PRNGKey(0), **dict(zip(names, values)))

    @jax.jit
    def step(params, data):
        sums, _ = jax.vmap(lambda one: model.e_step(params, one, None))(data)
        return model.m_step(params, properties, sums, model.initialize_m_step_state(params, properties))[0]

    def fit():
        params = first
        for _ in range(passes):
            params = step(params, data)
        jax.block_until_ready(params)

    jax.block_until_ready(step(step(first, data), data))
    return fit


def fit():
    header(
        "Sequences",
        "Steps",
        "States",
        "Ours, ms",
        "hmmlearn",
        "pomegranate",
        "dynamax",
        "To hmmlearn",
        "To the fastest",
    )
    to_hmmlearn, to_fastest = [], []
    for n, length in SHAPES:
        for k in STATES:
            X = np.array(truth(k).sample(n, length=length, random_state=0))
            model = ppl.HMM(k, "gaussian", "diag", n_init=1, max_iter=PASSES, tol=0, random_state=0, progress=False)
            ours, _ = best_time(partial(model.fit, list(X)))
            start, passes = model.set_params(max_iter=1).fit(X), 2 if n * length * k > 1e6 else PASSES
            # pomegranate loops over the steps in Python, and holds steps times states squared.
            runs = [fit_hmmlearn, fit_pomegranate if length <= 1000 and n * length * k * k < 2e8 else None, fit_dynamax]
            peers = [best_time(run(start, X, passes))[0] * PASSES / passes if run else math.inf for run in runs]
            to_hmmlearn.append(peers[0] / ours)
            to_fastest.append(min(peers) / ours)
            shown = ["-" if math.isinf(seconds) else ms(seconds) for seconds in peers]
            row(f"{n:,}", f"{length:,}", k, ms(ours), *shown, f"{to_hmmlearn[-1]:.1f}", f"{to_fastest[-1]:.1f}")
    print(
        f"\nGeometric mean to hmmlearn {geometric_mean(to_hmmlearn):.1f}; lowest to the fastest {min(to_fastest):.1f}"
    )


def verbs():
    header(
        "Sequences",
        "Steps",
        "States",
        "Score, ms",
        "Ratio",
        "Viterbi",
        "Ratio",
        "Smoothing",
        "Ratio",
        "Sample",
        "Ratio",
    )
    for n, length, k in [(1, 100, 4), (1, 1_000_000, 2), (1, 100_000, 64), (10_000, 20, 2), (10_000, 20, 24)]:
        model, cells = truth(k), []
        X, peer = model.sample(n, length=length, random_state=0), as_hmmlearn(model)
        joined = np.concatenate(X), [length] * n
        pairs = [
            (model.score_samples, peer.score),
            (model.predict, peer.predict),
            (model.predict_proba, peer.predict_proba),
        ]
        pairs = [(partial(ours, X), partial(theirs, *joined), 1) for ours, theirs in pairs]
        pairs.append(
            (
                partial(model.sample, n, length=length),
                partial(peer.sample, min(n * length, 5000)),
                max(1, n * length / 5000),
            )
        )
        for ours, theirs, scale in pairs:
            seconds = best_time(ours)[0]
            cells += [ms(seconds), f"{best_time(theirs)[0] * scale / seconds:.1f}"]
        row(f"{n:,}", f"{length:,}", k, *cells)


if __name__ == "__main__":
    prepare()
    ppl.HMM(2, "gaussian", "diag").fit(truth(2).sample(50))  # compiles the kernels
    for name in sys.argv[1:] or ["fit", "verbs"]:
        globals()[name]()
        print()
