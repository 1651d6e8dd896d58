"""Inverses of many small matrices. ``kernels.lowrank`` states the contract."""

import numpy as np

from ppl_models.kernels.compiled import kernel
from ppl_models.kernels.compiled.gaps import cholesky, invert
from ppl_models.kernels.compiled.lanes import WIDTH, gather, get, log, new_tile, put, splat, write


@kernel
def invert_shifted(matrices: np.ndarray, q: int, inverses: np.ndarray, log_determinants: np.ndarray) -> None:
    factor, product, order = new_tile(q * q), new_tile(q * q), np.arange(len(matrices))
    for start in range(0, len(matrices), WIDTH):
        rows = order[start : start + WIDTH]
        gather(matrices, rows, factor)
        for a in range(q):
            put(factor, a * q + a, get(factor, a * q + a) + 1.0)
        cholesky(factor, q)
        invert(factor, q)
        volume = splat(0.0)
        for a in range(q):
            volume -= 2.0 * log(get(factor, a * q + a))
            for b in range(a + 1):
                value = splat(0.0)
                for k in range(a, q):
                    value += get(factor, k * q + a) * get(factor, k * q + b)
                put(product, a * q + b, value)
                put(product, b * q + a, value)
        write(log_determinants, 0, start, volume)
        for lane in range(len(rows)):
            for entry in range(q * q):
                inverses[np.uint64(start + lane), entry] = product[entry, lane]
