import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from ppl_models.inference.lbfgs import minimise


def test_overlapping_runs_find_the_minimum_and_give_blas_its_threads_back():
    """The run that starts first also ends first."""
    first_began, second_began, first_ended = (threading.Event() for _ in range(3))

    def run(began, awaited):
        def objective(point):
            began.set()
            assert awaited.wait(30)
            return float(((point - 3) ** 2).sum()), 2 * (point - 3)

        return minimise(objective, np.zeros(2), [], Mock()).x

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(2) as pool:
        before, first = threadpool_info(), pool.submit(run, first_began, second_began)
        assert first_began.wait(30)
        second = pool.submit(run, second_began, first_ended)
        first.add_done_callback(lambda _: first_ended.set())
        np.testing.assert_allclose([first.result(), second.result()], 3)
        assert threadpool_info() == before
