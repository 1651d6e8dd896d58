"""Damaged network files and saved models. ``python tests/fuzz.py CASES SEED`` prints whatever is not a clear error.

A saved model is damaged both byte by byte, and behind a valid checksum, as if another program had edited it.
Such a file can hold absurd numbers in a sound form. It then opens, and a later verb may fail, but never crash or hang.
"""

import collections
import faulthandler
import json
import random
import re
import sys
import tempfile
import time
import traceback
import warnings
from functools import partial
from pathlib import Path

import torch
from keepsakes import CODE, FOLDER, arguments, opened

import ppl_models as ppl
from ppl_models.io import modelfile

WORDS = [
    "",
    "0",
    "-1",
    "1e999",
    "nan",
    "99999999999",
    "0.5",
    "{",
    "}",
    "(",
    ")",
    ";",
    ",",
    "|",
    '"',
    "/*",
    "\0",
    "é",
    "²",
]
VALUES = [None, True, -1, 0, 1, 3, 10**12, 1e300, float("nan"), "", "x", [], [[]], [0, 0], {}, {"dict": [[1]]}]
SLOW = 20  # seconds


def damaged_text(text, rng):
    words = re.findall(r"\s+|[\w.]+|.", text)
    for _ in range(rng.choice([1, 1, 2, 5])):
        i = rng.randrange(len(words))
        j = rng.choice([i + 1] * 4 + [i, i + rng.randrange(30)])
        words[i:j] = rng.choice([[rng.choice(WORDS)], [rng.choice(words)], words[i:j] * 2, [" "]])
    return "".join(words[: rng.choice([None] * 9 + [i])]).encode()


def damaged_bytes(content, rng):
    i = rng.randrange(rng.choice([16, 2000, len(content)]))
    return content[:i] + rng.randbytes(rng.randrange(3)) + content[i + rng.choice([0, 1, 2, 10**9]) :]


def damaged_json(value, rng):
    if isinstance(value, str) and value.startswith('{"model"'):  # a member's record
        return json.dumps(damaged_json(json.loads(value), rng))
    if not (isinstance(value, dict | list) and value) or rng.random() < 0.08:
        return rng.choice(VALUES + [value + 1, value - 1] * 6 if type(value) is int else VALUES)
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    if isinstance(value, dict) and "schema" in value and rng.random() < 0.8:
        key = rng.choice([name for name in ("options", "schema", "attributes", "members") if name in value])
    value = value.copy()
    if rng.random() < 0.1:
        del value[key]
    else:
        value[key] = damaged_json(value[key], rng)
    return value


def damaged_tensors(tensors, rng):
    old = tensors[name := rng.choice(sorted(tensors))]
    flat = old.flatten()
    spot = torch.arange(len(flat)) == rng.randrange(len(flat) or 1)
    extremes = [float("nan"), float("inf"), -1e30, 0] if old.is_floating_point() else [-2, -1, 0, 1, 7, 100]
    changes = [flat[:0], flat[1:], old[None], torch.cat([flat, flat]), old.long(), old.float(), old > 0, flat.flip(0)]
    changes += [flat.masked_fill(spot, value).view_as(old) for value in extremes] * 2
    return {key: value for key, value in (tensors | {name: rng.choice([None, *changes])}).items() if value is not None}


def use_network(network):
    network.query()
    network.score_samples(network.sample(2))


def use_model(name, X, model):
    model.score_samples(*arguments(name, X))
    model.summary()
    if name != "ConditionalDensity":
        model.sample(2)
        model.impute(*arguments(name, X))
    if model._calibration is not None:
        model.anomaly_pvalues(*arguments(name, X))


def cases(folder, n, seed):
    """For each damaged file: a label, a call that opens it, and one that uses the result."""
    saved, texts = {path: opened(path) for path in sorted(FOLDER.glob("*/*.ppl"))}, []
    for path, (model, _, _) in saved.items():
        for suffix in (".uai", ".bif")[: {ppl.BayesianNetwork: 2, ppl.MarkovNetwork: 1}.get(type(model), 0)]:
            model.write(own := folder / f"{path.stem}{suffix}")
            texts.append((suffix, own.read_text()))
    for i in range(n):
        rng = random.Random(f"{seed} {i}")
        suffix, text = rng.choice(texts)
        (target := folder / f"damaged{suffix}").write_bytes(damaged_text(text, rng))
        yield f"{i} {suffix}", partial(ppl.read_network, target), use_network
        path, target = rng.choice(list(saved)), folder / "damaged.ppl"
        (record, tensors), way = modelfile.read(path), rng.choice(["bytes", "record", "record", "tensors", "tensors"])
        if way == "bytes":
            target.write_bytes(damaged_bytes(path.read_bytes(), rng))
        elif way == "record":
            modelfile.write(target, damaged_json(record, rng), tensors)
        else:
            modelfile.write(target, record, damaged_tensors(tensors, rng))
        load = partial(ppl.load, target, **CODE.get(path.stem, {}))
        yield f"{i} {path.stem} {way}", load, partial(use_model, path.stem, saved[path][1])


def is_clear(error):
    """Ours, and not one that a library raised on the way."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    return type(error) in (ValueError, TypeError) and "ppl_models" in last.filename and last.line.startswith("raise")


def main(n, seed):
    warnings.simplefilter("ignore")
    faulthandler.enable()
    tally = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for label, read, use in cases(Path(folder), n, seed):
            began, outcome, model = time.process_time(), "accepted", None
            print(label, end="\r", file=sys.stderr)
            try:
                use(model := read())
            except Exception as error:
                outcome = "refused" if is_clear(error) else "unclear" if model is None else "failed in use"
                if outcome != "refused":
                    *_, last = (
                        one for one in traceback.extract_tb(error.__traceback__) if "ppl_models" in one.filename
                    )
                    print(label, repr(error)[:100], f"{Path(last.filename).name}:{last.lineno}")
            tally["slow" if time.process_time() > began + SLOW else outcome] += 1
    print(dict(tally))
    return tally["unclear"] + tally["slow"]


if __name__ == "__main__":
    sys.exit(bool(main(*map(int, sys.argv[1:]))))
