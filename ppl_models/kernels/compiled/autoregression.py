"""Windows of a linear autoregression. ``kernels.autoregression`` states the contract."""

import numpy as np

from ppl_models.kernels.compiled import kernel


@kernel
def assemble(
    cells: np.ndarray, index: np.ndarray, starts: np.ndarray, form: np.ndarray, band: np.ndarray, pull: np.ndarray
) -> None:
    """Add the windows' terms to the hidden cells' precision and to its product with their mean."""
    width = len(form) - 1
    for start in starts:
        for a in range(width):
            own = index[start + a]
            if own >= 0:
                pull[own] -= form[a, width]
                for b in range(width):
                    pull[own] -= form[a, b] * cells[start + b]
                    if index[start + b] >= own:
                        band[index[start + b] - own, own] += form[a, b]


@kernel
def invert_band(factor: np.ndarray) -> np.ndarray:
    """The band of a matrix's inverse, from the band of its Cholesky factor (Takahashi's recursion)."""
    width, n = factor.shape
    out = np.zeros((width, n))
    for j in range(n - 1, -1, -1):
        reach = min(width, n - j)
        for a in range(reach - 1, -1, -1):
            value = 0.0 if a else 1 / factor[0, j]
            for b in range(1, reach):
                value -= factor[b, j] * out[abs(a - b), j + min(a, b)]
            out[a, j] = value / factor[0, j]
    return out


@kernel
def window_sums(
    cells: np.ndarray,
    index: np.ndarray,
    starts: np.ndarray,
    form: np.ndarray,
    weights: np.ndarray,
    spread: np.ndarray,
    gram: np.ndarray,
) -> np.ndarray:
    """Each window's quadratic form. With ``weights``, also add its expected products to ``gram``."""
    width, forms, window = len(form) - 1, np.zeros(len(starts)), np.ones(len(form))
    for i, start in enumerate(starts):
        for a in range(width):
            window[a] = cells[np.uint64(start + a)]
        value = 0.0
        for a in range(width + 1):
            for b in range(width + 1):
                value += form[a, b] * window[a] * window[b]
        forms[i] = value
        for a in range(width + 1 if len(weights) else 0):
            for b in range(width + 1):
                gram[a, b] += weights[i] * window[a] * window[b]
            if spread.size and a < width and index[start + a] >= 0:
                for b in range(width):
                    one, other = index[start + a], index[start + b]
                    if other >= 0:
                        gram[a, b] += weights[i] * spread[abs(one - other), min(one, other)]
    return forms


@kernel
def recurse(cells: np.ndarray, weights: np.ndarray) -> None:
    """Add to each row of ``cells``, which holds one sequence's noise, what its earlier cells predict."""
    d, reach = weights.shape[0], weights.shape[1] - 1
    for row in cells:
        for start in range(reach, len(row), d):
            for j in range(d):
                row[start + j] += weights[j, reach]
                for a in range(reach):
                    row[start + j] += weights[j, a] * row[start - reach + a]
