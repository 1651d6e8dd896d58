"""One saved model of every family, with rows and their scores. ``python tests/keepsakes.py`` adds absent ones.

A file in ``saved/`` is never rewritten: every later version must open it. A new format version gets a new folder.
"""

import json
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
from pyro.infer.autoguide import AutoNormal
from zoo import CASES, SEQUENCE_CASES, Quadratic, new, table

import ppl_models as ppl
from ppl_models.io.modelfile import FORMAT_VERSION

FOLDER = Path(__file__).parent / "saved"
QUICK = {"max_iter": 2, "tol": 0, "random_state": 0}


def story(x):
    mean = pyro.sample("mean", dist.Normal(0.0, 100.0).expand([2]).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(mean, 10.0).to_event(1), obs=x)


CODE = {"EnergyModel": {"energy": Quadratic(2)}, "PyroModel": {"model": story}, "guided": {"guide": AutoNormal}}


def rows(*columns):
    return table(120)[list(columns)]


def images():
    return pd.DataFrame(np.random.default_rng(0).integers(2, size=(40, 9)))


def of_the_zoo(name):
    X = CASES[name].data(n=120) if name in CASES else SEQUENCE_CASES[name].data()[2]
    return new(name).fit(X), pd.DataFrame(X)


def fitted(model, X):
    return model.fit(X), X


def conditional():
    X = rows("height", "width").dropna()
    return ppl.ConditionalDensity("gaussian", hidden=4, **QUICK).fit(X[["width"]], X["height"]), X


MAKERS = {name: partial(of_the_zoo, name) for name in CASES | SEQUENCE_CASES} | {
    "PyroModel": lambda: fitted(ppl.PyroModel(story, **QUICK), rows("height", "width")),
    "guided": lambda: fitted(ppl.Gaussian(method="svi", guide=AutoNormal, **QUICK), rows("height", "width")),
    "hidden": lambda: fitted(
        ppl.BayesianNetwork([("h", "coin"), ("h", "flag")], hidden={"h": 2}, **QUICK), rows("coin", "flag")
    ),
    "agnostic": lambda: fitted(ppl.RNADE(2, ordering="agnostic", hidden=4, **QUICK), rows("coin", "height")),
    "PixelRNN": lambda: (ppl.PixelRNN(hidden=[4], **QUICK).fit(images().to_numpy().reshape(-1, 3, 3)), images()),
    "ConditionalDensity": conditional,
    "auto_fit": lambda: (ppl.auto_fit(X := rows("colour", "grade", "height"), 3, random_state=0), X),
}


def arguments(name, X):
    """What ``score_samples`` takes."""
    if name == "ConditionalDensity":
        return X[["width"]], X["height"]
    if name == "PixelRNN":
        return (X.to_numpy().reshape(-1, 3, 3),)
    return (X.iloc[:, 0] if name.startswith("MarkovChain") else X,)


def answers(name, model, X):
    found = {"scores": model.score_samples(*arguments(name, X)).tolist(), "n_parameters": model.n_parameters_}
    found["summary"] = model.summary().select_dtypes("number").fillna(0).to_numpy().ravel()[:40].tolist()
    return found | (
        {} if model._calibration is None else {"pvalues": model.anomaly_pvalues(*arguments(name, X)).tolist()}
    )


def opened(path):
    """A saved model, its rows, and the answers that it gave."""
    kept = json.loads(path.with_suffix(".json").read_text())
    return ppl.load(path, **CODE.get(path.stem, {})), pd.DataFrame(kept.pop("rows")), kept


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    (folder := FOLDER / f"version{FORMAT_VERSION}").mkdir(parents=True, exist_ok=True)
    for name, make in MAKERS.items():
        if not (path := folder / f"{name}.ppl").exists():
            model, X = make()
            model.save(path)
            kept = {"rows": json.loads(X[:8].to_json(orient="records"))}
            path.with_suffix(".json").write_text(
                json.dumps(kept | answers(name, model, pd.DataFrame(kept["rows"]))) + "\n"
            )
