"""The UAI format: a header, the variables' sizes, the factors' scopes, then their tables with the last axis fastest."""

import itertools
import math
import re
from functools import partial

import numpy as np

from ppl_models.io.network_file import MOST_ENTRIES, NetworkFile, at_line, log_table, spelled


class _Words:
    def __init__(self, text: str) -> None:
        self.text = re.sub(r"#.*", "", text)
        self.words, self.at = self.text.split(), 0

    def line(self, at: int) -> int:
        ends = itertools.accumulate(len(line.split()) for line in self.text.rstrip().split("\n"))
        return min(1 + sum(end <= at for end in ends), 1 + self.text.rstrip().count("\n"))

    def line_from(self, first: int, offset: int) -> int:
        return self.line(first + offset)

    def error(self, message: str, back: int = 1) -> ValueError:
        return at_line(self.line(self.at - back), message)

    def take(self, n: int, what: str) -> list[str]:
        if self.at + n > len(self.words):
            raise at_line(self.line(len(self.words)), f"the file ends before {what}.")
        self.at += n
        return self.words[self.at - n : self.at]

    def whole(self, what: str, low: int = 0, high: int = MOST_ENTRIES) -> int:
        (word,) = self.take(1, what)
        if not (word.isdecimal() and len(word) < 19 and low <= int(word) <= high):
            raise self.error(f"expected {what}, a whole number from {low} to {high:,}, but found {word[:40]!r}.")
        return int(word)

    def numbers(self, n: int, what: str) -> np.ndarray:
        values = np.empty(len(words := self.take(n, f"the end of {what}")))
        for i, word in enumerate(words):
            try:
                values[i] = float(word)
            except ValueError:
                raise self.error(f"{what} holds {word[:40]!r}, which is not a number.", n - i) from None
        return values


def parse(text: str) -> NetworkFile:
    words = _Words(text)
    if (kind := words.take(1, "its header")[0].upper()) not in ("MARKOV", "BAYES"):
        raise words.error(f"a UAI model starts with MARKOV or BAYES, not {kind[:40]!r}.")
    n, directed = words.whole("the number of variables", 1), kind == "BAYES"
    sizes = [words.whole("a variable's number of states", 1, 2**16) for _ in range(n)]
    if sum(sizes) > MOST_ENTRIES:
        raise words.error(f"the variables have more than {MOST_ENTRIES:,} states in all.")
    scopes, children, tables = [], set(), []
    for f in range(words.whole("the number of factors")):
        arity = words.whole(f"the size of scope {f}", directed, min(n, 63))
        scopes.append(scope := [words.whole(f"a variable of scope {f}", 0, n - 1) for _ in range(arity)])
        if len(set(scope)) < arity:
            raise words.error(f"scope {f} lists a variable twice.")
        if directed and scope[-1] in children:
            raise words.error(f"variable {scope[-1]} ends two scopes, so it has two tables.")
        children.update(scope[-1:])
    if directed and len(children) < n:
        raise words.error(f"variable {min(set(range(n)) - children)} ends no scope, so it has no table.")
    for f, scope in enumerate(scopes):
        shape = [sizes[v] for v in scope]
        if (size := words.whole(f"the size of table {f}")) != math.prod(shape):
            raise words.error(f"table {f} has {size} entries, but its scope calls for {math.prod(shape)}.")
        values = words.numbers(size, f"table {f}").reshape(shape)
        tables.append(log_table(values, directed, f"table {f}", partial(words.line_from, words.at - size)))
    if words.at < len(words.words):
        raise words.error(f"found {words.words[words.at][:40]!r} after the last table.", 0)
    order = sorted(range(n), key=lambda f: scopes[f][-1]) if directed else range(len(scopes))
    states = {v: list(range(size)) for v, size in enumerate(sizes)}
    return NetworkFile(states, [scopes[f] for f in order], [tables[f] for f in order], directed)


def render(network: NetworkFile) -> str:
    if not network.directed:  # pyAgrum takes a clique's lowest variable to change fastest, wherever it is listed
        orders = [np.argsort(scope)[::-1].astype(int) for scope in network.scopes]
        tables = [table.transpose(order) for table, order in zip(network.log_tables, orders)]
        network = network._replace(scopes=[sorted(scope)[::-1] for scope in network.scopes], log_tables=tables)
    sizes = [len(states) for states in network.states.values()]
    lines = [
        "BAYES" if network.directed else "MARKOV",
        str(len(sizes)),
        " ".join(map(str, sizes)),
        str(len(network.scopes)),
    ]
    lines += [" ".join(map(str, [len(scope), *scope])) for scope in network.scopes]
    for table in network.log_tables:
        if np.abs(table[np.isfinite(table)]).max(initial=0) > 700:
            raise ValueError(
                "UAI holds potentials, and some of these are beyond the range of float64. Use save instead."
            )
        lines += [
            "",
            str(table.size),
            *(
                " ".join(map(spelled, row))
                for row in np.atleast_2d(np.exp(table)).reshape(-1, table.shape[-1] if table.ndim else 1)
            ),
        ]
    return "\n".join(lines) + "\n"
