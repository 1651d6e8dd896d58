"""Running a junction tree over rows of evidence. ``kernels.junction`` describes the arguments.

The workspace holds the factors' tables, each variable's evidence, a one, each step's scale and the steps' results. A
variable that a plan leaves out is observed, and only shifts where its factors' tables start.
"""

import math
from typing import Any

import numpy as np

from ppl_models.kernels.compiled import bare_kernel, kernel
from ppl_models.kernels.compiled.contraction import add_logs, differentiate, multiply, operands, share_out
from ppl_models.kernels.compiled.uniforms import uniform_at

_LOW, _HIGH = 1e-60, 1e30  # a table that may have left this range is measured and rescaled
_LOST = 1e-120  # products of entries this far apart may underflow, so the row is left to the logarithms


@kernel
def scale_tables(logs: np.ndarray, starts: np.ndarray) -> tuple:
    """The tables, each divided by its largest entry; those entries' logarithms; each table's least positive entry."""
    linear, peaks, lows = np.empty(len(logs)), np.empty(len(starts) - 1), np.empty(len(starts) - 1)
    for f in range(len(peaks)):
        high, low = -math.inf, math.inf
        for i in range(starts[f], starts[f + 1]):
            high, low = max(high, logs[i]), min(low, logs[i] if logs[i] > -math.inf else math.inf)
        peaks[f], lows[f] = (high, math.exp(low - high)) if high > -math.inf else (0.0, 1.0)
        for i in range(starts[f], starts[f + 1]):
            linear[i] = math.exp(logs[i] - peaks[f])
    return logs, linear, peaks, lows


@bare_kernel
def likelihood(cell: float, state: int, size: int, noise: float) -> float:
    """p(the cell as it was read | its true state)."""
    if np.isnan(cell) or size == 1:
        return 1.0
    return 1 - noise if cell == state else noise / (size - 1)


@bare_kernel
def _rescale(flat: np.ndarray, lanes: int, start: int, stop: int, scale: int, totals: np.ndarray) -> float:
    """Bring each lane's largest entry to one, and return the least positive entry. A lane that is lost gets NaN."""
    least = 1.0
    for lane in range(lanes):
        high, low = 0.0, math.inf
        for i in range(start * lanes + lane, stop * lanes, lanes):
            high, low = (
                max(high, flat[np.uint64(i)]),
                min(low, flat[np.uint64(i)] if flat[np.uint64(i)] > 0 else math.inf),
            )
        if high > 0:
            lost = low < _LOST * high
            flat[scale * lanes + lane] = factor = 0.0 if lost else 1 / high
            totals[lane] += math.nan if lost else math.log(high)
            least = least if lost else min(least, low / high)
            for i in range(start * lanes + lane, stop * lanes, lanes):
                flat[np.uint64(i)] *= factor
    return least


@bare_kernel
def _trace(
    flat: Any, lanes: int, lane: int, plan: Any, where: Any, entries: Any, is_log: bool, seed: int, out: Any
) -> None:
    """Walk back through the steps, choosing each state that was summed out: at random, or with no seed the best."""
    steps, offsets, _, roots, _, active = plan
    first_result = len(active) + len(out)
    for root in roots:
        entries[root] = 0
    for s in range(len(steps) - 1, -1, -1):
        step, entry, chosen, best, total = steps[s], entries[first_result + s], 0, -math.inf, 0.0
        left, right = operands(step, offsets, entry, 0)
        for state in range(step[2] if step[2] > 1 else 0):
            a = flat[(where[step[0]] + left + state * step[3]) * lanes + lane]
            b = flat[(where[step[1]] + right + state * step[4]) * lanes + lane]
            if seed == 0:
                chosen, best = (state, a + b) if a + b > best else (chosen, best)
            else:
                weight = math.exp(a + b - flat[where[first_result + s] + entry]) if is_log else a * b
                total += weight
                if uniform_at(seed, s << 24 | state) * total < weight:
                    chosen = state
        entries[step[0]], entries[step[1]] = left + chosen * step[3], right + chosen * step[4]
    for v in range(len(out)):
        if plan[4][v]:
            out[v] = entries[len(active) + v]


@kernel
def sweep(
    graph: Any, tables: Any, plan: Any, asked: Any, rows: Any, answer: Any, values: Any, slopes: Any, maximise: Any
) -> None:
    """Answer these rows. With ``maximise`` None it works in plain numbers, and scores NaN where those fall short."""
    (sizes, firsts, bounds, scopes, starts), (logs, linear, peaks, lows) = graph, tables
    (steps, offsets, results, roots, free, active), (x, noise, weights, places, seed) = plan, asked
    scores, marginals, counts, draws = answer
    flat, flat_slopes, n_factors, n = values.reshape(-1), slopes.reshape(-1), len(active), len(sizes)
    lanes, is_log, backward = len(flat) // len(values), maximise is not None, len(slopes) > 0
    evidence, one, first_result = len(logs), len(logs) + firsts[n], n_factors + n
    where, entries = (
        np.empty(first_result + len(steps) + 1, np.int64),
        np.empty(first_result + len(steps) + 1, np.int64),
    )
    low, high, totals, peak = np.ones(len(where)), np.ones(len(where)), np.empty(lanes), 0.0
    for f in range(n_factors):
        where[f], low[f], peak = starts[f], lows[f], peak + (peaks[f] if active[f] and not is_log else 0.0)
    for v in range(n):
        where[n_factors + v], low[n_factors + v] = (
            evidence + firsts[v],
            likelihood(0, 1, sizes[v], noise[v]) * (1 - noise[v]) or 1 / sizes[v],
        )
    for s in range(len(steps)):
        where[first_result + s] = one + 1 + len(steps) + results[s]
    where[-1] = one
    for lane in range(lanes if len(steps) else 0):
        for i in range(evidence):
            flat[i * lanes + lane] = logs[i] if is_log else linear[i]
        flat[one * lanes + lane] = 0.0 if is_log else 1.0
    if backward and len(steps):
        flat_slopes[: (one + 1) * lanes] = 0.0

    for block in range(0, len(rows), lanes):
        here = rows[block : block + lanes]
        for lane in range(lanes):
            cells, totals[lane] = x[here[min(lane, len(here) - 1)]], peak
            for v in range(n):
                for state in range(sizes[v] if free[v] else 0):
                    seen = likelihood(cells[v], state, sizes[v], noise[v])
                    flat[(evidence + firsts[v] + state) * lanes + lane] = math.log(seen) if is_log else seen
        for f in range(n_factors if lanes == 1 else 0):
            shift = 0
            for i in range(bounds[f], bounds[f + 1] if active[f] else 0):
                u = np.uint64(scopes[np.uint64(i)])
                shift = shift * sizes[u] + (0 if free[u] or sizes[u] == 1 else np.int64(cells[u]))
            where[f] = starts[f] + shift

        for s in range(len(steps)):
            step, node = steps[s], first_result + s
            a, b, out = step[0], step[1], where[node]
            if maximise is not None:
                add_logs(values, step, offsets, where[a], where[b], out, maximise)
            else:
                multiply(values, step, offsets, where[a], where[b], out)
                low[node], high[node] = low[a] * low[b], high[a] * high[b] * step[2]
                for lane in range(lanes):
                    flat[(one + 1 + s) * lanes + lane] = 1.0
                    if min(low[a], low[b]) < _LOST:
                        totals[lane] = math.nan
                if low[node] < _LOW or high[node] > _HIGH:
                    low[node], high[node] = (
                        _rescale(flat, lanes, out, out + step[6] * step[8], one + 1 + s, totals),
                        1.0,
                    )
        for lane in range(len(here)):
            total = totals[lane]
            for root in roots:
                if root < n_factors:
                    total += logs[where[root]] - (0.0 if is_log else peaks[root])
                else:
                    total += flat[where[root]] if is_log else math.log(flat[where[root] * lanes + lane])
            scores[here[lane]] = total

        for lane in range(len(here) if len(draws) else 0):
            for copy in range(places[here[lane]], places[here[lane] + 1] if scores[here[lane]] > -math.inf else 0):
                own = seed and np.int64(uniform_at(seed, copy) * 2.0**53) + 1
                _trace(flat, lanes, lane, plan, where, entries, is_log, own, draws[copy])
        if not backward:
            continue

        for lane in range(lanes):
            counted = lane < len(here) and scores[here[lane]] > -math.inf
            totals[lane] = weights[here[lane]] if counted else 0.0
            for root in roots:
                if root >= n_factors:
                    at = where[root] * lanes + lane
                    flat_slopes[at] = totals[lane] if is_log or not counted else totals[lane] / flat[at]
                elif len(counts):
                    counts[where[root]] += totals[lane]
        if len(steps):
            flat_slopes[evidence * lanes : (one + 1) * lanes] = 0.0
        for s in range(len(steps) - 1, -1, -1):
            step, out = steps[s], where[first_result + s]
            for node in (step[0], step[1]):
                if node >= first_result:
                    size = results[node - first_result + 1] - results[node - first_result]
                    flat_slopes[where[node] * lanes : (where[node] + size) * lanes] = 0.0
            if maximise is not None:
                share_out(values, slopes, step, offsets, where[step[0]], where[step[1]], out)
            else:
                differentiate(values, slopes, step, offsets, where[step[0]], where[step[1]], out, one + 1 + s)
        for v in range(n if len(marginals) else 0):
            for lane in range(len(here)):
                row = here[lane]
                if free[v]:
                    for i in range(firsts[v], firsts[v + 1]):
                        at = (evidence + i) * lanes + lane
                        marginals[i, row] = flat_slopes[at] * (1.0 if is_log else flat[at])
                if sizes[v] == 1 or (noise[v] == 0 and not np.isnan(x[row, v])):
                    marginals[firsts[v] + (np.int64(x[row, v]) if sizes[v] > 1 else 0), row] = 1.0

    for i in range(len(counts) if len(steps) else 0):
        for lane in range(lanes):
            counts[i] += flat_slopes[i * lanes + lane] * (1.0 if is_log else linear[i])
