"""The BIF format for Bayesian networks."""

import itertools
import json
import math
import re
import urllib.parse
from collections.abc import Iterable
from functools import cache
from typing import Any

import lark
import numpy as np

from ppl_models.io.columns import label_from_json, label_to_json, preview
from ppl_models.io.network_file import MOST_ENTRIES, NetworkFile, at_line, log_table, spelled

# Lists of names and of numbers are single tokens, which makes parsing several times faster.
_GRAMMAR = r"""
    start: (network | variable | probability)*
    network: "network"i NAME? "{" PROPERTY* "}"
    variable: "variable"i NAME "{" PROPERTY* "type"i "discrete"i "[" COUNT "]" STATES ";" PROPERTY* "}"
    probability: "probability"i GROUP "{" (PROPERTY | (GROUP | TABLE | DEFAULT) NUMBERS ";")* "}"
    TABLE: "table"i
    DEFAULT: "default"i
    COUNT: /[0-9]{1,9}/
    NAME: /"[^"\n]*"|[^\s{};"][^{};"\n]*/
    STATES: /\{(?:"[^"\n]*"|[^{};"])*\}/
    GROUP: /\((?:"[^"\n]*"|[^(){};"])*\)/
    NUMBERS: /[-+.0-9][-+.,0-9eE\s]*/
    PROPERTY: /property\b(?:"[^"\n]*"|[^;"])*;/i
    %ignore /\s+/
"""
_COMMENT = re.compile(r'("[^"\n]*")|//[^\n]*|/\*.*?(?:\*/|\Z)', re.DOTALL)
_SPLITS = re.compile(r'\s*("[^"]*"|[^,|"]*[^,|"\s])'), re.compile(r'"[^"]*"|[^\s,|"]+')  # at commas; at spaces too
_ORIGINAL = re.compile(r'property ppl_models = "([^"]*)";')
_KEYWORDS = {"network", "variable", "probability", "property", "type", "discrete", "table", "default"}
_EXPECTED = {
    "NUMBERS": "numbers",
    "COUNT": "a whole number",
    "NAME": "a name",
    "STATES": "states in braces",
    "GROUP": "names in parentheses",
}


@cache
def _parser() -> lark.Lark:
    return lark.Lark(_GRAMMAR, parser="lalr")


def _blocks(text: str) -> list:
    text = _COMMENT.sub(lambda found: found[1] or " " + "\n" * found[0].count("\n"), text)
    try:
        return _parser().parse(text).children
    except lark.UnexpectedInput as error:
        names = getattr(error, "accepts", None) or getattr(error, "allowed", None) or ()
        literal = {one.name: repr(one.pattern.value) for one in _parser().terminals} | {"PROPERTY": "'property'"}
        expected = " or ".join(sorted((literal | _EXPECTED).get(name, "the end") for name in names))
        ended = getattr(error, "token", None) == ""
        found = "the end of the file" if ended else repr(text[error.pos_in_stream :][:30].split("\n")[0])
        raise at_line(error.line, f"expected {expected}, but found {found}.") from None


def _names(token: str, fits: Any) -> list[str]:
    """Names are split at commas, and at spaces too if only that ``fits``."""
    first = None
    for pattern in _SPLITS:
        names = [name.strip('"') for name in pattern.findall(token[1:-1])]
        if fits(names):
            return names
        first = first or names
    return first or []


def _variable(name: Any, *parts: Any) -> tuple[str, list[str], list]:
    """Its name and states in the file, and as they were before they were written, if a property says."""
    count, listed = (part for part in parts if part.type != "PROPERTY")
    own, states = name.strip().strip('"'), _names(listed, lambda names: len(names) == int(count))
    if not 0 < len(states) == int(count) == len(set(states)):
        raise at_line(listed.line, f"{own!r} must have {count} different states, but lists {preview(states)}.")
    for part in parts:
        if found := _ORIGINAL.fullmatch(part):
            try:
                labels = list(map(label_from_json, json.loads(urllib.parse.unquote(found[1]))))
                if hash(labels[0]) is not None and len(set(labels[1:])) == len(labels) - 1 == len(states):
                    return own, states, labels
            except (ValueError, TypeError, IndexError, RecursionError):
                pass
            raise at_line(part.line, f"the property ppl_models does not suit the states of {own!r}. Delete it.")
    return own, states, [own, *states]


def _numbers(token: Any, size: int, name: str) -> list[float]:
    try:
        values = list(map(float, token.replace(",", " ").split()))
    except ValueError as error:
        raise at_line(token.line, f"in the table of {name}, {error}.") from None
    if len(values) != size:
        raise at_line(token.line, f"the table of {name} needs {size} numbers here, but has {len(values)}.")
    return values


def _table(head: Any, parts: list, scope: list[str], states: dict[str, dict[str, int]]) -> np.ndarray:
    shape, name, parents = [len(states[one]) for one in scope], repr(scope[-1]), scope[:-1]
    size, n_lines = shape[-1], math.prod(shape[:-1])
    values, lines, default = np.empty((n_lines, size)), np.zeros(n_lines, int), None
    for key, numbers in zip(parts[::2], parts[1::2]):
        at: Any = slice(None)
        if key.type == "DEFAULT":
            default = numbers
            continue
        if key.type == "TABLE":  # the node's own state changes slowest
            given: Any = np.reshape(_numbers(numbers, size * n_lines, name), (size, -1)).T
        else:
            at, found = 0, _names(key, lambda names: len(names) == len(parents))
            if len(found) != len(parents):
                raise at_line(key.line, f"{name} has the parents {parents}, but this row names {preview(found)}.")
            for parent, state in zip(parents, found):
                if state not in states[parent]:
                    raise at_line(key.line, f"{parent!r} has no state {state!r}, only {preview(states[parent])}.")
                at = at * len(states[parent]) + states[parent][state]
            given = _numbers(numbers, size, name)
        if lines[at].any():
            raise at_line(key.line, f"the table of {name} has this row already, from line {lines[at].max()}.")
        values[at], lines[at] = given, key.line
    if default is not None:
        values[lines == 0], lines[lines == 0] = _numbers(default, size, name), default.line
    if not lines.all():
        absent = [list(states[one])[i] for one, i in zip(parents, np.unravel_index(lines.argmin(), shape[:-1] or 1))]
        raise at_line(head.line, f"the table of {name} lacks the row ({', '.join(absent)}).")
    return log_table(values, True, name, lambda entry: lines[entry // size]).reshape(shape)


def parse(text: str) -> NetworkFile:
    blocks, states, labels, declared = _blocks(text), {}, {}, {}
    for block in (block for block in blocks if block.data == "variable"):
        (name, listed, original), line = _variable(*block.children), block.children[0].line
        if name in states or original[0] in labels:
            raise at_line(line, f"the variable {name!r} is declared twice.")
        states[name], labels[original[0]], declared[name] = dict(zip(listed, itertools.count())), original[1:], line
    numbers, tables, entries = dict(zip(states, itertools.count())), {}, 0
    for head, *parts in (block.children for block in blocks if block.data == "probability"):
        child, *parents = _names(head, lambda names: all(name in states for name in names)) or [""]
        if unknown := [name for name in (child, *parents) if name not in states]:
            raise at_line(head.line, f"{unknown[0]!r} is not declared as a variable.")
        if child in tables or len({child, *parents}) <= len(parents):
            raise at_line(head.line, f"{child!r} has two tables, or this one lists a variable twice.")
        scope = [*parents, child]
        if (entries := entries + math.prod(len(states[name]) for name in scope)) > MOST_ENTRIES or len(scope) > 63:
            raise at_line(head.line, f"with that of {child!r} the tables pass the limit of {MOST_ENTRIES:,} entries.")
        rows = [part for part in parts if part.type != "PROPERTY"]
        tables[child] = [numbers[name] for name in scope], _table(head, rows, scope, states)
    if not states:
        raise at_line(1, "the file declares no variable.")
    if bare := [name for name in states if name not in tables]:
        raise at_line(declared[bare[0]], f"{bare[0]!r} has no table of probabilities.")
    return NetworkFile(labels, [tables[name][0] for name in states], [tables[name][1] for name in states], True)


def _plain(labels: Iterable, are_states: bool) -> list[str]:
    """Different names that every reader takes. A name that is plain already stays as it is."""

    def is_plain(name: str) -> bool:
        pattern = r"[A-Za-z_][\w.-]*" + r"|-?\d+" * are_states
        return bool(re.fullmatch(pattern, name, re.ASCII)) and name.lower() not in _KEYWORDS

    spellings = list(map(str, labels))
    reserved, names = set(filter(is_plain, spellings)), dict[str, None]()
    for spelling in spellings:
        name = spelling if is_plain(spelling) else re.sub(r"[^\w.-]", "_", spelling, flags=re.ASCII)
        while not is_plain(name) or name in names or (name != spelling and name in reserved):
            name = f"_{name}"
        names[name] = None
    return list(names)


def render(network: NetworkFile) -> str:
    if not network.directed:
        raise ValueError("BIF holds Bayesian networks only. Write a Markov network to a .uai file.")
    names, states = _plain(network.states, False), [_plain(own, True) for own in network.states.values()]
    lines = ["network unknown {", "}"]
    for name, own, (label, labels) in zip(names, states, network.states.items()):
        lines += [f"variable {name} {{", f"  type discrete [ {len(own)} ] {{ {', '.join(own)} }};"]
        if [name, *own] != [label, *labels]:
            original = json.dumps(list(map(label_to_json, [label, *labels])), separators=(",", ":"))
            original = urllib.parse.quote(original, safe="[],")
            lines.append(f'  property ppl_models = "{original}";')
        lines.append("}")
    for (*parents, child), table in zip(network.scopes, network.log_tables):
        lines.append(f"probability ( {names[child]}{' | ' * bool(parents)}{', '.join(names[v] for v in parents)} ) {{")
        for key, row in zip(
            itertools.product(*(states[v] for v in parents)), np.exp(table).reshape(-1, table.shape[-1])
        ):
            lines.append(f"  {'(' + ', '.join(key) + ')' if parents else 'table'} {', '.join(map(spelled, row))};")
        lines.append("}")
    return "\n".join(lines) + "\n"
