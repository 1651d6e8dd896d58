"""Planning exact inference on a factor graph: an order of elimination, and the products that it leads to.

A graph is ``sizes`` (V,), the variables' numbers of states, and its factors' scopes, which lie end to end in ``scopes``
between ``bounds``. Only ``free`` variables and ``active`` factors count. Nothing here allocates a table.
"""

import heapq

import numpy as np

from ppl_models.kernels.compiled import kernel

FEWEST_FILLS, LIGHTEST_FILLS, SMALLEST_CLIQUE, AS_GIVEN = range(4)
_WIDEST = 40  # variables in a clique, beyond which it is not examined
_INNER = 256  # entries that a step's inner loop covers at the least
STEP_FIELDS = 9  # a, b, states summed, their strides in a and b, inner table and length, outer table and length


@kernel
def _room(pool: np.ndarray, needed: int) -> np.ndarray:
    if needed <= len(pool):
        return pool
    larger = np.empty(2 * needed, np.int64)
    for i in range(len(pool)):
        larger[i] = pool[i]
    return larger


@kernel
def neighbours(n: int, bounds: np.ndarray, scopes: np.ndarray, free: np.ndarray, active: np.ndarray) -> tuple:
    """Each variable's neighbours: a pool, where its list starts in the pool, and its length."""
    first, degree, seen = np.zeros(n + 1, np.int64), np.zeros(n, np.int64), np.full(n, -1)
    pool = np.empty(0, np.int64)
    for filling in range(2):
        for f in range(len(active)):
            for i in range(bounds[f], bounds[f + 1] if active[f] else 0):
                for j in range(bounds[f], bounds[f + 1] if free[scopes[i]] else 0):
                    if i != j and free[scopes[j]]:
                        if filling:
                            pool[first[scopes[i]] + degree[scopes[i]]] = scopes[j]
                        degree[scopes[i]] += 1
        if not filling:
            for v in range(n):
                first[v + 1], degree[v] = first[v] + degree[v], 0
            pool = np.empty(first[n], np.int64)
    for v in range(n):
        listed, degree[v] = degree[v], 0
        for i in range(first[v], first[v] + listed):
            if seen[pool[i]] != v:
                seen[pool[i]], pool[first[v] + degree[v]] = v, pool[i]
                degree[v] += 1
    return pool, first, degree


@kernel
def _priority(v: int, rule: int, sizes: np.ndarray, graph: tuple, marks: np.ndarray) -> float:
    """Lower goes first."""
    pool, first, degree = graph
    if degree[v] > _WIDEST:
        return 1e300
    around, cells, missing = range(first[v], first[v] + degree[v]), float(sizes[v]), 0.0
    for i in around:
        cells *= sizes[pool[i]]
    if rule == SMALLEST_CLIQUE:
        return cells
    total = 0
    for i in around:
        marks[pool[i]] = sizes[pool[i]] if rule == LIGHTEST_FILLS else 1
        total += marks[pool[i]]
    for i in around if degree[v] > 1 else range(0):
        u = pool[i]
        apart = total - marks[u]
        for j in range(first[u], first[u] + degree[u]):
            apart -= marks[pool[j]]
        missing += apart * marks[u]
    for i in around:
        marks[pool[i]] = 0
    return missing + np.log(cells) / 100


@kernel
def eliminate(sizes: np.ndarray, free: np.ndarray, graph: tuple, rule: int, bias: np.ndarray, limit: float) -> tuple:
    """An order, the cells in all its cliques, and its largest clique. It gives up once the cells pass ``limit``.

    Priorities are multiplied by ``bias``, which under the rule ``AS_GIVEN`` is the priority itself.
    """
    pool, first, degree = graph[0].copy(), graph[1].copy(), graph[2].copy()
    n, used, done, total, most = len(sizes), len(pool), 0, 0.0, 0.0
    space, marks, priority = degree.copy(), np.zeros(n, np.int64), bias.copy()
    order, largest, touched, stale = (
        np.empty(n, np.int64),
        np.empty(0, np.int64),
        np.zeros(n, np.int64),
        np.empty(n, np.int64),
    )
    waiting = [(0.0, 0)][:0]
    for v in range(n):
        if free[v]:
            priority[v] *= 1.0 if rule == AS_GIVEN else _priority(v, rule, sizes, (pool, first, degree), marks)
            heapq.heappush(waiting, (priority[v], v))
    while waiting and total <= limit:
        listed, v = heapq.heappop(waiting)
        if listed != priority[v]:
            continue
        priority[v], order[done], clique, cells = -1.0, v, np.full(degree[v] + 1, v), float(sizes[v])
        for i in range(degree[v]):
            clique[i] = pool[first[v] + i]
            cells *= sizes[clique[i]]
        done, total, n_stale = done + 1, total + cells, 0
        if cells > most:
            most, largest = cells, clique
        for u in clique[: len(clique) - 1 if total <= limit else 0]:
            start, old = first[u], degree[u]
            if old + len(clique) - 3 > space[u]:
                first[u], space[u] = used, 2 * (old + len(clique))
                used += space[u]
                pool = _room(pool, used)
            degree[u] = 0
            for i in range(start, start + old):
                if pool[i] != v:
                    marks[pool[i]], pool[first[u] + degree[u]] = 1, pool[i]
                    degree[u] += 1
            for other in clique[:-1]:
                if other != u and not marks[other]:
                    pool[first[u] + degree[u]] = other
                    degree[u] += 1
            # A new edge changes the fills of the variables next to it too.
            for i in range(first[u], first[u] + degree[u] + 1):
                other = u if i == first[u] + degree[u] else pool[i]
                marks[other] = 0
                if (other == u or (degree[u] >= old and rule < SMALLEST_CLIQUE)) and touched[other] != done:
                    touched[other], stale[n_stale] = done, other
                    n_stale += 1
        for u in stale[: 0 if rule == AS_GIVEN else n_stale]:
            now = bias[u] * _priority(u, rule, sizes, (pool, first, degree), marks)
            if now != priority[u]:
                priority[u] = now
                heapq.heappush(waiting, (now, u))
    return order[:done], total, largest


@kernel
def _join(a: int, b: int, nodes: tuple, rank: np.ndarray, sizes: np.ndarray, axes: np.ndarray) -> tuple:
    """Fill ``axes`` with the variables of two nodes and their strides in each. Return their number, and the cells."""
    pool, begin, end = nodes
    i, j, n, cells = begin[a], begin[b], 0, 1
    while i < end[a] or j < end[b]:
        in_a = j == end[b] or (i < end[a] and rank[pool[i]] <= rank[pool[j]])
        in_b = i == end[a] or (j < end[b] and rank[pool[j]] <= rank[pool[i]])
        axes[n, 0] = pool[i] if in_a else pool[j]
        axes[n, 1], axes[n, 2] = pool[i + 1] if in_a else 0, pool[j + 1] if in_b else 0
        i, j, n, cells = i + 2 * in_a, j + 2 * in_b, n + 1, cells * sizes[axes[n, 0]]
    return n, cells


@kernel
def _list_offsets(axes: np.ndarray, low: int, high: int, sizes: np.ndarray, out: np.ndarray, at: int) -> int:
    """Write, in pairs, where each combination of these axes lies in the two operands. Return how many there are."""
    out[at], out[at + 1], n = 0, 0, 1
    for axis in range(high - 1, low - 1, -1):
        for i in range(n, n * sizes[axes[axis, 0]]):
            out[at + 2 * i] = out[at + 2 * (i - n)] + axes[axis, 1]
            out[at + 2 * i + 1] = out[at + 2 * (i - n) + 1] + axes[axis, 2]
        n *= sizes[axes[axis, 0]]
    return n


@kernel
def build(sizes: np.ndarray, bounds: np.ndarray, scopes: np.ndarray, active: np.ndarray, order: np.ndarray) -> tuple:
    """The junction tree of an order, as steps that each multiply two nodes and may sum a variable out.

    The nodes are the factors, then each variable's evidence, then the steps' results. A clique is never stored: its
    members are multiplied in pairs, smallest first, and the last product is summed as it is made.

    Returns:
        The steps, their tables of offsets, where each result starts, and the nodes that are single numbers.
    """
    n_factors, n, members = len(active), len(sizes), 2 * (len(active) + len(sizes)) + len(sizes)
    rank = np.full(n, -1)
    for i in range(len(order)):
        rank[order[i]] = i
    # A node's scope is a list of variables and their strides, in the order of elimination.
    pool, used = np.empty(2 * (len(scopes) + n), np.int64), 0
    begin, end, cells = np.zeros(members, np.int64), np.zeros(members, np.int64), np.ones(members, np.int64)
    bucket, after = np.full(n + 1, -1), np.full(members, -1)  # linked lists; the last holds the single numbers
    for node in range(n_factors + n):
        is_factor = node < n_factors
        if active[node] if is_factor else rank[node - n_factors] >= 0:
            begin[node], stride = used, 1
            for i in range(bounds[node + 1] - 1, bounds[node] - 1, -1) if is_factor else range(0, -1, -1):
                v, at = scopes[i] if is_factor else node - n_factors, used
                if rank[v] >= 0:
                    while at > begin[node] and rank[pool[at - 2]] > rank[v]:
                        pool[at], pool[at + 1], at = pool[at - 2], pool[at - 1], at - 2
                    pool[at], pool[at + 1], used, cells[node] = v, stride, used + 2, cells[node] * sizes[v]
                stride *= sizes[v]
            end[node], home = used, pool[begin[node]] if used > begin[node] else n
            after[node], bucket[home] = bucket[home], node
    steps, starts = np.empty((members - n_factors - n, STEP_FIELDS), np.int64), np.zeros(members + 1, np.int64)
    offsets, listed, made, axes = np.empty(64, np.int64), 0, 0, np.empty((64, 3), np.int64)
    for v in order:
        a = -1
        while bucket[v] >= 0:
            best, least, node, before, previous, looked = -1, 2**62, bucket[v], -1, -1, 0
            while node >= 0 and looked < 32:
                cost = cells[node] if a < 0 else _join(a, node, (pool, begin, end), rank, sizes, axes)[1]
                if cost < least:
                    best, least, before = node, cost, previous
                previous, node, looked = node, after[node], looked + 1
            if before < 0:
                bucket[v] = after[best]
            else:
                after[before] = after[best]
            if a < 0:
                a = best
                if bucket[v] >= 0:
                    continue
                best = members - 1  # a variable in no factor is multiplied by a one, which has no scope
            width, joint = _join(a, best, (pool, begin, end), rank, sizes, axes)
            summed = 1 if bucket[v] < 0 else 0
            states, middle, inner = sizes[v] if summed else 1, width, 1
            while middle > summed and inner < _INNER:
                middle, inner = middle - 1, inner * sizes[axes[middle - 1, 0]]
            outer, result = joint // states // inner, n_factors + n + made
            offsets, pool = _room(offsets, listed + 2 * (inner + outer)), _room(pool, used + 2 * width)
            _list_offsets(axes, middle, width, sizes, offsets, listed)
            _list_offsets(axes, summed, middle, sizes, offsets, listed + 2 * inner)
            step = steps[made]
            step[0], step[1], step[2], step[3], step[4] = (
                a,
                best if best < members - 1 else -1,
                states,
                axes[0, 1],
                axes[0, 2],
            )
            step[5], step[6], step[7], step[8] = listed, inner, listed + 2 * inner, outer
            begin[result], cells[result], stride = used, inner * outer, inner * outer
            for axis in range(summed, width):
                stride //= sizes[axes[axis, 0]]
                pool[used], pool[used + 1], used = axes[axis, 0], stride, used + 2
            end[result], starts[made + 1] = used, starts[made] + inner * outer
            a, made, listed = result, made + 1, listed + 2 * (inner + outer)
        home = pool[begin[a]] if end[a] > begin[a] else n
        after[a], bucket[home] = bucket[home], a
    roots, count, node = np.empty(members, np.int64), 0, bucket[n]
    while node >= 0:
        roots[count], count, node = node, count + 1, after[node]
    return steps[:made], offsets[:listed], starts[: made + 1], roots[:count]
