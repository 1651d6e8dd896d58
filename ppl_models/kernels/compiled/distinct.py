"""Finding the distinct rows of a matrix by hashing. It runs before the data move to a device."""

import numpy as np

from ppl_models.kernels.compiled import kernel


@kernel
def distinct_rows(bits: np.ndarray, weights: np.ndarray, limit: int) -> tuple[np.ndarray, np.ndarray]:
    """The first position and total weight of each distinct row; nothing if there are more than ``limit``.

    Args:
        bits: the matrix viewed as uint64.
        weights: one for each row, or one for all.
    """
    size = 16
    while size < 2 * min(limit, len(bits)):
        size *= 2
    slots = np.full(size, -1, np.int32)
    rows, totals, hashes = np.empty(size // 2, np.int64), np.zeros(size // 2), np.empty(size // 2, np.uint64)
    found = 0
    for row in range(len(bits)):
        code = np.uint64(0)
        for j in range(bits.shape[1]):
            code = (code ^ bits[row, j] ^ (bits[row, j] >> np.uint64(32))) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(
                1
            )
            code ^= code >> np.uint64(29)
        slot = np.int64(code >> np.uint64(32)) % size
        while slots[slot] >= 0:
            same = hashes[slots[slot]] == code
            if same:
                other = rows[slots[slot]]
                for j in range(bits.shape[1]):
                    same &= bits[other, j] == bits[row, j]
            if same:
                break
            slot = (slot + 1) % size
        if slots[slot] < 0:
            if found == limit:
                return rows[:0], totals[:0]
            slots[slot], rows[found], hashes[found] = found, row, code
            found += 1
        totals[slots[slot]] += weights[min(row, len(weights) - 1)]
    return rows[:found], totals[:found]
