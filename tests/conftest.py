import gc
import itertools
import os

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pyro
import pytest
import torch

collect_ignore = ["elsewhere.py"]  # importing it registers a device for the whole process
matplotlib.use("agg")
if "PYTEST_XDIST_WORKER" in os.environ:  # the workers already fill the cores
    torch.set_num_threads(1)
    os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"  # for the notebooks


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: "test_a_tutorial" not in item.name)  # a long test run last leaves a core idle


def pytest_collection_finish():
    gc.freeze()  # or each full collection would visit every object of the imported libraries


@pytest.fixture(autouse=True)
def clean_slate(monkeypatch):
    """Models without a ``random_state`` still differ from each other, but not from one run to the next."""
    seeds, generator = itertools.count(10**6), np.random.default_rng
    monkeypatch.setattr(np.random, "default_rng", lambda seed=None: generator(next(seeds) if seed is None else seed))
    torch.manual_seed(0)
    pyro.clear_param_store()
    yield
    plt.close("all")
