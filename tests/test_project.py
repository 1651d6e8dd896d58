"""The command, the data sets, the notebooks, the manual and the layering."""

import ast
import itertools
import re
import runpy
from pathlib import Path

import nbformat
import networkx as nx
import pandas as pd
import pytest
from jupyter_client.manager import start_new_kernel

import ppl_models as ppl
from ppl_models.plots.page import Section, render_page

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("ppl_models/**/*.py")
}
LAYERS = [
    "cli",
    "workflow",
    "models",
    "estimator",
    "inference",
    "components",
    "distributions",
    "kernels",
    "plots",
    "io",
]


def test_users_text_stays_text():
    X = pd.DataFrame({r"$\bad{$": [1.5, 2.0, 4.1], "<script>": ["$a_$", "_b", "<b>"]})
    model = ppl.Mixture().fit(X)
    page = render_page("<i>", [Section("<u>", "<s>", model.plot(X)), Section("", "", model.summary())])
    assert not re.search("<(script|b|i|u|s)>", page)


@pytest.mark.parametrize(
    ("name", "shape", "gaps"),
    [
        ("penguins", (344, 8), 19),
        ("faithful", (272, 2), 0),
        ("iris", (150, 5), 0),
        ("election", (944, 8), 0),
        ("abilities", (301, 9), 0),
        ("earthquakes", (107,), 0),
        ("digits", (1797, 65), 0),
    ],
)
def test_data_sets(name, shape, gaps):
    frame = getattr(ppl.datasets, f"load_{name}")()
    assert (frame.shape, frame.isna().sum().sum()) == (shape, gaps)


@pytest.fixture(scope="module")
def kernel():
    """The notebooks share one, since importing the libraries takes longer than most of them do."""
    manager, client = start_new_kernel()
    yield client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


AFRESH = """
import os, warnings, pyro
os.chdir({folder!r})
pyro.clear_param_store()
warnings.resetwarnings()
get_ipython().reset()
"""


@pytest.mark.parametrize("path", sorted(ROOT.glob("tutorials/*.ipynb")), ids=lambda path: path.stem)
def test_a_tutorial_runs_and_checks_its_claim(path, kernel, tmp_path):
    notebook = nbformat.read(path, 4)
    code = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert any("assert " in cell.source for cell in code)
    assert any("pyro.sample(" in cell.source for cell in code)
    assert any("## Exercise" in cell.source for cell in notebook.cells)
    assert any("image/png" in output.get("data", {}) for cell in code for output in cell.outputs)
    for source in [AFRESH.format(folder=str(tmp_path)), *(cell.source for cell in code)]:
        reply = kernel.execute_interactive(source, timeout=300, output_hook=lambda _: None)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])


@pytest.mark.parametrize("path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.stem)
def test_a_page_runs_and_its_links_resolve(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = path.read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    assert [link for link in re.findall(r"\]\(([\w./-]+)[#)]", text) if not (path.parent / link).exists()] == []


def test_the_api_reference_is_up_to_date():
    assert runpy.run_path(ROOT / "docs/build_api.py")["page"]() == (ROOT / "docs/api.md").read_text(), "run make docs"


def test_the_course_lists_every_notebook_and_uses_every_model():
    paths = sorted(ROOT.glob("tutorials/*.ipynb"))
    assert re.findall(r"\((\w+\.ipynb)\)", (ROOT / "tutorials/README.md").read_text()) == [path.name for path in paths]
    assert [int(path.name[:2]) for path in paths] == list(range(1, len(paths) + 1))
    text = "".join(path.read_text() for path in paths)
    models = [name for name in ppl.__all__ if hasattr(getattr(ppl, name), "fit")]
    assert [name for name in models if not re.search(rf"ppl\.{name}\b", text)] == ["Blend"]  # which auto_fit makes


def test_the_table_of_verbs_is_true():
    lines = (ROOT / "docs/models.md").read_text().split("## Verbs")[1].split("\n## ")[0].splitlines()
    (_, *groups), _, *rows = (
        [cell.strip(" `") for cell in line.strip("|").split("|")] for line in lines if line[:1] == "|"
    )
    columns = {model: j for j, group in enumerate(groups) for model in group.split("`, `")}
    assert set(columns) == {name for name in ppl.__all__ if hasattr(getattr(ppl, name), "fit")}
    for verbs, *marks in rows:
        for verb, (model, j) in itertools.product(verbs.split("`, `"), columns.items()):
            assert hasattr(getattr(ppl, model), verb) == (marks[j] != "absent"), (model, verb)


def imports(path):
    """Our modules that a file imports, wherever it does so."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name.startswith("ppl_models"))
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("ppl_models"):
            names = [f"{node.module}.{alias.name}" for alias in node.names if alias.name != "__version__"]
            yield from (name if name in MODULES else node.module for name in names)


def test_imports_point_down_and_form_no_cycle():
    graph = nx.DiGraph(
        (name, other) for name, path in MODULES.items() if name != "ppl_models" for other in imports(path)
    )
    for name, other in graph.edges:  # the package itself is an index of the models
        own, theirs = (LAYERS.index(f"{module}.models".split(".")[1]) for module in (name, other))
        assert theirs >= own, f"{name} imports {other}"
    assert list(nx.simple_cycles(graph)) == []


def test_a_familys_module_opens_with_its_story():
    found = 0
    for path in ROOT.glob("ppl_models/models/**/*.py"):
        defined = [
            node for node in ast.parse(path.read_text()).body if isinstance(node, ast.ClassDef | ast.FunctionDef)
        ]
        methods = [own for node in defined for own in node.body if isinstance(own, ast.FunctionDef)]
        if any(own.name == "story" and not own.decorator_list for own in methods):
            found += 1
            assert methods[0].name == "story" and methods[0] in defined[0].body, path
    assert found > 12
