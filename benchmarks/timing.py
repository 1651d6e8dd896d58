"""What the benchmarks share."""

import math
import os
import platform
import time
import warnings

from threadpoolctl import threadpool_limits


def prepare():
    """Refuse settings that would slow the peers, and describe the machine."""
    if slowing := [name for name in os.environ if name in ("OPENBLAS_CORETYPE", "OPENBLAS_L2_SIZE")]:
        raise SystemExit(f"Unset {' and '.join(slowing)} first: they slow the peers down.")
    warnings.simplefilter("ignore")
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")


def best_time(function, budget=0.6):
    """The shortest of as many runs as fit in ``budget`` seconds, and the last result."""
    time.sleep(0.15)  # lets the previous library's threads stop spinning
    times = []
    while sum(times) < budget and len(times) < 200:
        start = time.perf_counter()
        result = function()
        times.append(time.perf_counter() - start)
    return min(times), result


def peer_time(function, rows):
    """``best_time`` with the better of one thread and all of them: on small inputs a peer's thread pools can fight."""
    with threadpool_limits(1):
        alone = [best_time(function)] if rows <= 50_000 else []
    return min([*alone, best_time(function)], key=lambda timed: timed[0])


def geometric_mean(values):
    return math.exp(sum(map(math.log, values)) / len(values))


def header(*titles):
    row(*titles)
    row(*["---"] * len(titles))


def row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def ms(seconds):
    return "fails" if math.isinf(seconds) else f"{1000 * seconds:,.{0 if seconds >= 0.01 else 2}f}"
