"""Writes ``api.md`` from the docstrings. ``make docs`` runs it, and a test holds the page to its output."""

import inspect
import re
from collections import defaultdict
from pathlib import Path

import ppl_models as ppl

PUBLIC = {name: getattr(ppl, name) for name in sorted(ppl.__all__, key=str.lower)}
MODELS = {name: value for name, value in PUBLIC.items() if hasattr(value, "fit")}
COMMON = ("method", "guide", "prior", "column_types", "n_init", "max_iter", "tol", "batch_size", "random_state")
COMMON += ("device", "progress")


def markdown(text):
    def bullets(found):
        return re.sub(r"^    (\w+):", r"- `\1`:", re.sub(r"\n {8}", " ", found[1]), flags=re.M)

    text = re.sub(r"^Args:\n((?: {4}.*\n?)+)", bullets, text, flags=re.M)
    text = re.sub(r"^>>> (?:.+\n?)+", lambda found: f"```pycon\n{found[0].rstrip()}\n```\n", text, flags=re.M)
    text = re.sub(r"``docs/([\w-]+\.md)``", r"[\1](\1)", text)
    return re.sub(r"(?<!`)``(?!`)", "`", text).replace("::\n", ":\n").rstrip()


def signature(name, function, without=()):
    given = inspect.signature(function).parameters.values()
    kept = [one.replace(annotation=one.empty) for one in given if one.name not in ("self", "cls", *without)]
    return f"{name}{inspect.Signature(kept)}"


def members(cls):
    """Its public methods and properties that this package defines, unwrapped."""
    for name in dir(cls):
        owner = next(base for base in cls.__mro__ if name in vars(base))
        value = vars(owner)[name]
        function = inspect.unwrap(getattr(value, "fget", None) or getattr(value, "__func__", value))
        if name[0] != "_" and inspect.isfunction(function) and function.__module__.startswith("ppl_models"):
            yield name, isinstance(value, property), function


def entry(cls, name, is_property, function):
    text = markdown(inspect.getdoc(function) or inspect.getdoc(getattr(cls, name)) or "")
    return f"- **`{name if is_property else signature(name, function)}`** {text}".replace("\n", "\n  ").rstrip()


def shared():
    """The members that most models have in the same form."""
    users = defaultdict(list)
    for cls in MODELS.values():
        for member in members(cls):
            users[member].append(cls)
    return {member: found[0] for member, found in sorted(users.items(), key=lambda item: item[0][0]) if len(found) > 14}


def section(name, value, seen):
    """A member is described under the first class that has it."""
    call = (
        signature(name, value, COMMON if name in MODELS else ())
        if name not in ("Estimate", "PosteriorWarning")
        else name
    )
    own, borrowed = [], defaultdict(list)
    for member in members(value) if name in MODELS else ():
        if member not in seen:
            seen[member] = name
            own.append(entry(value, *member))
        elif seen[member]:
            borrowed[seen[member]].append(f"`{member[0]}`")
    own += [f"- As for [`{other}`](#{other.lower()}): {', '.join(names)}." for other, names in borrowed.items()]
    return [f"### `{name}`", f"`{call}`", markdown(inspect.getdoc(value)), *["\n".join(own)] * bool(own)]


def page():
    common = shared()
    seen = dict.fromkeys(common, "")
    loaders = {name: value for name, value in vars(ppl.datasets).items() if name.startswith(("load_", "fetch_"))}
    parts = [
        "# API reference",
        "`make docs` writes this page from the docstrings. The models' signatures leave out the\n"
        "[common options](estimators.md#options), and [Models](models.md#verbs) says which has which verb.",
        "## Shared verbs",
        "\n".join(entry(cls, *member) for member, cls in common.items()),
        "## Models",
        *(part for name, cls in MODELS.items() for part in section(name, cls, seen)),
        "## Functions and distributions",
        *(
            part
            for name, one in PUBLIC.items()
            if name not in [*MODELS, "datasets"]
            for part in section(name, one, seen)
        ),
        "## `datasets`",
        "\n".join(entry(ppl.datasets, name, False, function) for name, function in loaders.items()),
    ]
    return re.sub(r" +\n", "\n", "\n\n".join(parts)) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("api.md").write_text(page())
