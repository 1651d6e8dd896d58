"""Bayesian and Markov networks beside pyAgrum, pgmpy and published results.

    python benchmarks/networks.py FOLDER [queries] [batches] [em] [files] [competition] [learned]

FOLDER holds the bnlearn networks as ``NAME.bif``, instances of the UAI 2014 competition with their ``.evid``,
``.PR`` and ``.MAR`` files, and the binary data sets as ``NAME.npz``.
"""

import gzip
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pyagrum as gum
from timing import best_time, geometric_mean, header, ms, prepare, row

import ppl_models as ppl
from data import splits

SCRATCH = tempfile.TemporaryDirectory()
WINMINE = {"nltcs": -6.02, "plants": -12.65, "baudio": -40.50, "jester": -53.85, "dna": -80.65, "bbc": -257.86}


def networks(folder):
    """Each network, and pyAgrum's copy. That is read from our file, since it refuses states such as <5."""
    found = {path: ppl.read_network(path) for path in Path(folder).rglob("*.bif*")}
    for path, net in sorted(found.items(), key=lambda item: len(item[1].states_)):
        net.write(copy := f"{SCRATCH.name}/copy.bif")
        yield path.name.split(".")[0], path, net, gum.loadBN(copy)


def evidence_for(net, n, seed):
    """Simulated rows, of which each shows from a twentieth to a third of the variables."""
    rng, rows = np.random.default_rng(seed), net.sample(n, random_state=seed)
    return rows.where(rng.random(rows.shape) < rng.uniform(0.05, 1 / 3, (n, 1)))


def as_numbers(net, frame):
    return [
        {v: int(state) for v, state in enumerate(cells) if state == state} for cells in net.to_tensor(frame).tolist()
    ]


def peer_marginals(engine, nodes, evidence):
    engine.setEvidence(evidence)
    engine.makeInference()
    return [engine.posterior(v) for v in nodes]


def peer_loop(bn, cases, budget):
    """With the better of one thread and two."""
    engine, nodes, times = gum.LazyPropagation(bn), range(bn.size()), []
    for threads in (1, 2):
        engine.setNumberOfThreads(threads)
        times.append(best_time(lambda: [len(peer_marginals(engine, nodes, case)) for case in cases], budget)[0])
    return min(times)


def queries(folder):
    header("Network", "Nodes", "Ours, ms", "pyAgrum", "Ratio", "Largest difference")
    ratios = []
    for name, _, net, bn in networks(folder):
        frame = evidence_for(net, 8 if name == "munin1" else 70, 0)
        cases, numbered = [cells.dropna().to_dict() for _, cells in frame.iterrows()], as_numbers(net, frame)
        net.query()
        start = time.perf_counter()  # timed once, so that no tree that is made for some evidence is used twice
        answers = [net.query(evidence=case) for case in cases]
        seconds, theirs, engine = time.perf_counter() - start, peer_loop(bn, numbered, 0.3), gum.LazyPropagation(bn)
        difference = max(
            np.abs(table.toarray() - list(ours.values())).max()
            for answer, case in zip(answers[:8], numbered)
            for ours, table in zip(answer.values(), peer_marginals(engine, range(bn.size()), case))
        )
        ratios.append(theirs / seconds)
        row(
            name, bn.size(), ms(seconds / len(cases)), ms(theirs / len(cases)), f"{ratios[-1]:.1f}", f"{difference:.0e}"
        )
    print(f"\nGeometric mean: {geometric_mean(ratios):.1f}")


def batches(folder):
    header("Network", "Ours, ms", "pyAgrum", "Ratio")
    for name, _, net, bn in networks(folder):
        if name != "munin1":
            frame = evidence_for(net, 10_000, 1)
            net.marginals(frame[:20])
            seconds, _ = best_time(lambda net=net, frame=frame: net.marginals(frame))
            theirs = 100 * peer_loop(bn, as_numbers(net, frame[:100]), 0.3)  # from a hundredth of the rows
            row(name, ms(seconds), ms(theirs), f"{theirs / seconds:.0f}")


def em(folder):
    header("Network", "Ours, ms", "pyAgrum", "Ratio", "Gain")
    for name, _, net, bn in networks(folder):
        if name in ("asia", "sachs", "insurance", "alarm"):
            rows, held_out = net.sample(2000, random_state=0), net.sample(5000, random_state=1)
            rows = rows.mask(np.random.default_rng(0).random(rows.shape) < 0.2)
            rows.to_csv(file := f"{SCRATCH.name}/rows.csv", index=False, na_rep="?")
            model = ppl.BayesianNetwork(net.edges_, prior={"concentration": 2}, tol=0, max_iter=10, progress=False)
            model.fit(rows[:200])
            seconds, _ = best_time(lambda model=model, rows=rows: model.fit(rows))
            learner = gum.BNLearner(file, bn, ["?"])
            learner.useSmoothingPrior(1)
            learner.useEMWithDiffCriterion(1e-12)
            learner.EMsetMaxIter(10)
            theirs, found = best_time(lambda learner=learner, bn=bn: learner.learnParameters(bn.dag()))
            theirs *= 10 / learner.EMnbrIterations()
            gum.saveBN(found, file := f"{SCRATCH.name}/found.bif")
            gain = model.score(held_out) - ppl.read_network(file).score(held_out)
            row(name, ms(seconds), ms(theirs), f"{theirs / seconds:.0f}", f"{gain:+.3f}")


def files(folder):
    from pgmpy.readwrite import BIFReader
    from pgmpy.sampling import BayesianModelSampling

    header("Network", "Load, ms", "Ratio", "100 rows, ms", "Ratio", "20,000 rows, ms", "Ratio")
    for name, path, net, _ in networks(folder):
        text = (gzip.open if path.suffix == ".gz" else open)(path, "rt").read()
        theirs, peer = best_time(lambda text=text: BIFReader(string=text).get_model(), 0.3)
        pairs = [(best_time(lambda path=path: ppl.read_network(path), 0.2)[0], theirs)]
        draw = BayesianModelSampling(peer).forward_sample
        for n in (100, 20_000):
            calls = lambda n=n, net=net: net.sample(n), lambda n=n, draw=draw: draw(n, show_progress=False)
            pairs.append([best_time(call, 0.2)[0] for call in calls])
        row(name, *(cell for ours, theirs in pairs for cell in (ms(ours), f"{theirs / ours:.1f}")))


def competition(folder):
    header("Instance", "log10 Z", "Published", "Marginals' largest difference", "Seconds", "Annealed log10 Z")
    for path in sorted(Path(folder).rglob("*.uai")):
        evid, total, listed = (Path(f"{path}.{kind}").read_text().split()[1:] for kind in ("evid", "PR", "MAR"))
        evidence, start = dict(zip(map(int, evid[::2]), map(int, evid[1::2]))), time.perf_counter()
        net = ppl.read_network(path)
        found, log_z = net.query(evidence=evidence), net.log_partition(evidence) / np.log(10)
        seconds, published = time.perf_counter() - start, np.array(listed[1:], float).reshape(-1, 3)[:, 1:]
        difference = np.abs(published - [list(one.values()) for one in found.values()]).max()
        try:
            estimate = net.log_partition(evidence, method="ais")
            annealed = f"{estimate / np.log(10):.2f} ± {estimate.error / np.log(10):.2f}"
        except ValueError:
            annealed = "fails"
        row(path.stem, f"{log_z:.6g}", total[0], f"{difference:.0e}", f"{seconds:.1f}", annealed)


def learned(folder):
    header("Data", "Test log-likelihood", "Reference", "Edges", "Seconds")
    for name, reference in [*WINMINE.items(), ("binarized_mnist", -134.99)]:
        options = {"structure": "chow-liu", "prior": {"concentration": 2}} if "mnist" in name else {}
        (train, _, test), start = splits(folder, name), time.perf_counter()
        net = ppl.BayesianNetwork(progress=False, **options).fit(train)
        row(name, f"{net.score(test):.2f}", reference, len(net.edges_), f"{time.perf_counter() - start:.1f}")


if __name__ == "__main__":
    prepare()
    for part in sys.argv[2:] or ["queries", "batches", "em", "files", "competition", "learned"]:
        globals()[part](sys.argv[1])
        print()
