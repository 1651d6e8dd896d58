import gc
import os

import matplotlib
import matplotlib.pyplot as plt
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
def clean_slate():
    torch.manual_seed(0)
    pyro.clear_param_store()
    yield
    plt.close("all")
