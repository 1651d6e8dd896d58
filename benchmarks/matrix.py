"""Every family, verb, interface and size, beside its fastest peer or a stated baseline.

    python benchmarks/matrix.py [FAMILY ...] [--figure growth.png]

``entrants.py`` says what each cell is beside. A cell is milliseconds, megabytes of peak memory, and the ratio.
"""

import argparse
import ctypes
import gc
import importlib
import itertools
import subprocess
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import psutil
from entrants import ENTRANTS, SCRATCH
from growth import growth
from threadpoolctl import threadpool_limits
from timing import geometric_mean, header, prepare, row

import ppl_models as ppl
from ppl_models.inference.export import import_arviz

SIZES, INTERFACES = ("1 row", "small", "large"), ("array", "frame")
PEER_SCRIPT = """
import sys, joblib, pandas as pd
verb, model, data, out = sys.argv[1:]
imputer, mixture = joblib.load(model)
rows = mixture.sample(int(data))[0] if verb == "sample" else imputer.transform(pd.read_csv(data).to_numpy())
frame = pd.DataFrame(rows)
(frame.assign(score=mixture.score_samples(rows)) if verb == "score" else frame).to_csv(out, index=False)
"""


def seconds(call, budget=0.06):
    """The shortest of the runs that fit in the budget. A quick call gets at least two."""
    times = []
    while (sum(times) < budget or (len(times) < 2 and times[0] < 0.4)) and len(times) < 100:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def mean_seconds(call, budget=0.06):
    """For ``sample``, whose small calls now and then draw ahead for the next ones."""
    call()
    calls, start = 0, time.perf_counter()
    while time.perf_counter() - start < budget or calls < 2:
        calls, _ = calls + 1, call()
    return (time.perf_counter() - start) / calls


def peak(call):
    """Megabytes by which a call raises the memory of this process, its result included."""
    with suppress(OSError, AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
    process, done = psutil.Process(), threading.Event()
    seen = [process.memory_info().rss]

    def watch():
        while not done.wait(0.001):
            seen.append(process.memory_info().rss)

    (watcher := threading.Thread(target=watch)).start()
    try:
        _ = call()
        seen.append(process.memory_info().rss)
    finally:
        done.set()
        watcher.join()
    return (max(seen) - seen[0]) / 1e6


def cell(call, beside, is_large, known, seconds=seconds):
    """A peer gets the better of one thread and all of them. ``scale`` stretches the time of a shortened job.

    A baseline takes arrays, so its time is ``known`` when the frame comes.
    """
    (name, theirs, scale), began = (*beside, 1)[:3], time.perf_counter()
    megabytes = peak(call)
    if time.perf_counter() - began > 3 and is_large:  # too long to repeat, though watching its memory slows it
        ours = time.perf_counter() - began
    else:
        ours, megabytes = seconds(call), megabytes if is_large else peak(call)
    if not (known and name[0] == "*"):
        with threadpool_limits(1):
            known[:] = [seconds(theirs)]
        known += [seconds(theirs)] if is_large and known[0] < 0.5 else []
    return name, ours, megabytes, scale * min(known) / ours


def as_frame(X):
    return pd.DataFrame(X) if X.ndim == 2 else pd.Series(X) if X.ndim == 1 else None


def cells_of(entrant):
    """The verb, whether there are gaps, the size, the interface and the cell."""
    example, times = entrant.rows(3000, False), defaultdict(list)
    models = {"array": entrant.model}
    if as_frame(example) is not None:
        models["frame"] = entrant.new().fit(as_frame(example))
    for size, gaps, (interface, model) in itertools.product(SIZES, (False, True), models.items()):
        n = {"1 row": 1, "small": entrant.small, "large": entrant.large_with_gaps if gaps else entrant.large}[size]
        X = entrant.rows(n, gaps) if interface == "array" else as_frame(entrant.rows(n, gaps))
        calls = {"score_samples": (partial(model.score_samples, X), X, gaps)}
        if n > 1:
            calls["fit"] = lambda X=X: entrant.new().fit(X), X, gaps
        if hasattr(model, "transform"):
            calls["transform"] = partial(model.transform, X), X, gaps
        if gaps:
            calls["impute"] = partial(model.impute, X), X
        else:
            calls["sample"] = partial(model.sample, n), n
            calls["sample_given"] = (
                partial(model.sample, min(n, entrant.large_with_gaps), entrant.given(model)),
                min(n, entrant.large_with_gaps),
            )
        if size == "small" and interface == "array" and entrant.posterior and (entrant.has_gibbs or not gaps):
            calls["posterior"] = partial(model.posterior, X, chains=2, draws=entrant.draws), X
        for verb, (call, *arguments) in calls.items():
            if (beside := getattr(entrant, verb)) is not None:
                is_large = size == "large" or verb == "posterior"
                timer = mean_seconds if verb == "sample" and not is_large else seconds
                found = cell(call, beside(*arguments), is_large, times[verb, gaps, size], timer)
                yield verb, gaps, size, interface, found
    path, code = Path(SCRATCH.name, "model"), {"model": entrant.model.model} if entrant.name == "PyroModel" else {}
    save, dump = partial(entrant.model.save, path), partial(joblib.dump, entrant.model, path.with_suffix(".pkl"))
    yield "save", False, "small", "array", cell(save, ("*joblib", dump), False, [])
    beside = "*joblib", partial(joblib.load, path.with_suffix(".pkl"))
    yield "load", False, "small", "array", cell(partial(ppl.load, path, **code), beside, False, [])
    if entrant.has_command:
        yield from command_cells(entrant, models["frame"])


def process(*arguments):
    began, child = time.perf_counter(), psutil.Popen(list(map(str, arguments)), stderr=subprocess.DEVNULL)
    most = 0
    while child.poll() is None:
        with suppress(psutil.Error):
            most = max(most, child.memory_info().rss)
        time.sleep(0.01)
    assert not child.returncode, arguments
    return time.perf_counter() - began, most / 1e6


def command_cells(entrant, model):
    """Beside a script of pandas and scikit-learn. Both start a new process."""
    ours, theirs, data, out = (Path(SCRATCH.name, name) for name in ("model.ppl", "peer.pkl", "in.csv", "out.csv"))
    model.save(ours)
    joblib.dump((entrant.imputer, entrant.peer(False)), theirs)
    for size, n in (("small", entrant.small), ("large", entrant.large)):
        pd.DataFrame(entrant.rows(n, True)).round(4).to_csv(data, index=False)
        for verb, name in (("score", "score_samples"), ("impute", "impute"), ("sample", "sample")):
            source = ["-n", n] if verb == "sample" else [data]
            taken, megabytes = process(Path(sys.executable).with_name("ppl-models"), verb, ours, *source, "-o", out)
            peer = process(sys.executable, "-c", PEER_SCRIPT, verb, theirs, source[-1], out)[0]
            yield name, verb != "sample", size, "command", ("pandas and scikit-learn", taken, megabytes, peer / taken)


def digits(value):
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=list(ENTRANTS))
    parser.add_argument("--figure", help="also measure time against size, and draw it in this file")
    args = parser.parse_args()
    prepare()
    import_arviz()
    importlib.import_module("torch._dynamo")  # or Pyro's first optimiser would pay for it
    columns, ratios = list(itertools.product(SIZES, INTERFACES)), {True: [], False: []}
    header("Family", "Verb", "Beside", *(f"{size}, {interface}" for size, interface in columns))
    for name in args.families:
        gc.collect()
        gc.freeze()  # or a search of all the libraries' objects lands on whichever call is running
        lines = {}
        for verb, gaps, size, interface, (beside, taken, megabytes, ratio) in cells_of(ENTRANTS[name]()):
            label = verb.replace("_given", ", given") + ", gaps" * (gaps and verb != "impute")
            label, interface = (f"{label}, command", "frame") if interface == "command" else (label, interface)
            shown = f"**{digits(ratio)}**" if ratio < 1 else digits(ratio)
            lines.setdefault((label, beside), {})[size, interface] = (
                f"{digits(1000 * taken)} / {megabytes:.0f} / {shown}"
            )
            ratios[beside[0] != "*"].append(ratio)
        for (label, beside), found in sorted(lines.items()):
            row(
                name, label, f"*{beside[1:]}*" if beside[0] == "*" else beside, *(found.get(key, "") for key in columns)
            )
    for is_peer, found in ratios.items():
        if found:
            what, slower = "a peer" if is_peer else "a baseline", int((np.array(found) < 1).sum())
            print(f"\nBeside {what}: {len(found)} cells, geometric mean {geometric_mean(found):.1f}, {slower} slower.")
    if args.figure:
        growth(args.figure, seconds, peak)


if __name__ == "__main__":
    main()
