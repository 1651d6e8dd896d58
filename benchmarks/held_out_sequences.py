"""Held-out likelihood of real sequences.

    python benchmarks/held_out_sequences.py FOLDER

FOLDER holds ``alice.txt``, ``lambda_phage.fasta`` and ``jsb_chorales.json``, in its usual split.
"""

import argparse
import json
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from timing import header, prepare, row

import ppl_models as ppl

ORDERS = [0, 1, 2, 3, 4, 5, 6, 8, 12]


def bits(text, order):
    """Bits per character of the last tenth, given the rest."""
    series, cut = pd.Series(list(text), dtype="category"), len(text) * 9 // 10
    model = ppl.MarkovChain(order).fit(series[:cut])
    return (model.score(series[:cut]) - model.score(series)) / (len(text) - cut) / np.log(2)


def piano_rolls(chorales):
    return [np.array([np.isin(np.arange(21, 109), step) for step in chorale], int) for chorale in chorales]


def stock_pyro(train, k, steps=300):
    """The HMM of Pyro's own example, on ``DiscreteHMM``, with each chorale padded by a mask."""
    lengths = torch.tensor(list(map(len, train)))
    x = torch.nn.utils.rnn.pad_sequence([torch.tensor(one).float() for one in train], batch_first=True)
    pyro.set_rng_seed(0)
    pyro.clear_param_store()
    seen = x.sum((0, 1)) / lengths.sum()

    def model(batch):
        start = pyro.param("start", torch.zeros(k))
        moves = pyro.param("moves", 2 * torch.eye(k))
        notes = pyro.param("notes", lambda: seen.logit(1e-4) + torch.randn(k, 88))
        keys = (
            dist.Bernoulli(logits=notes).to_event(1).mask((torch.arange(x.shape[1]) < lengths[batch, None])[..., None])
        )
        with pyro.plate("chorales", len(batch)):
            pyro.sample("x", dist.DiscreteHMM(start, moves, keys), obs=x[batch])

    svi = pyro.infer.SVI(
        model, lambda batch: None, pyro.optim.ClippedAdam({"lr": 0.2, "lrd": 0.992}), pyro.infer.Trace_ELBO()
    )
    for _ in range(steps):
        svi.step(torch.randperm(len(x))[:16])
    start, moves, notes = (pyro.param(name).detach().double() for name in ("start", "moves", "notes"))
    probs = torch.stack([(-notes).sigmoid(), notes.sigmoid()], -1).transpose(0, 1).numpy()
    return ppl.HMM.from_params(start.softmax(0) @ moves.softmax(1), moves.softmax(1), probs=probs)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    prepare()
    header("Bits a character, by order", *ORDERS)
    genome = "".join((folder / "lambda_phage.fasta").read_text().splitlines()[1:])
    for name, text in {"Alice": (folder / "alice.txt").read_text(), "Lambda phage": genome}.items():
        row(name, *(f"{bits(text, order):.3f}" for order in ORDERS))
    print()
    splits = json.loads((folder / "jsb_chorales.json").read_text())
    train, test = piano_rolls(splits["train"]), piano_rolls(splits["test"])
    ppl.HMM(2, "bernoulli", n_init=1).fit(train[:2])  # compiles the kernels
    header("JSB chorales", "States", "Test nats a step", "Fit, s")
    fits = [
        ("`HMM`", k, lambda k: ppl.HMM(k, "bernoulli", random_state=0, progress=False).fit(train)) for k in (1, 16, 64)
    ]
    for name, k, fit in [*fits, ("Pyro's `DiscreteHMM`", 16, lambda k: stock_pyro(train, k))]:
        start = time.perf_counter()
        model = fit(k)
        seconds = time.perf_counter() - start
        row(name, k, f"{-model.score_samples(test).sum() / sum(map(len, test)):.2f}", f"{seconds:.1f}")
