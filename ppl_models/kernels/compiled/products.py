"""A matrix product whose left side is mostly zeros, and otherwise ones."""

import numpy as np

from ppl_models.kernels.compiled import kernel


@kernel
def add_chosen_rows(
    marks: np.ndarray, table: np.ndarray, shares: np.ndarray, start: np.ndarray, out: np.ndarray
) -> None:
    """``out = marks @ table + outer(shares, start)``."""
    chosen = np.empty(marks.shape[1] + 1, np.uint32)
    for row in range(len(out)):
        n, own, share = 0, out[row], shares[row]
        for i in range(marks.shape[1]):
            chosen[np.uint64(n)] = i
            n += marks[row, i] != 0
        for j in range(len(own)):
            own[j] = share * start[j]
        for i in range(0, n - 5, 6):
            a, b, c = table[chosen[i]], table[chosen[i + 1]], table[chosen[i + 2]]
            d, e, f = table[chosen[i + 3]], table[chosen[i + 4]], table[chosen[i + 5]]
            for j in range(len(own)):
                own[j] += a[j] + b[j] + c[j] + d[j] + e[j] + f[j]
        for i in range(n - n % 6, n):
            a = table[chosen[i]]
            for j in range(len(own)):
                own[j] += a[j]
