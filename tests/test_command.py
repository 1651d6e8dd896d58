"""``ppl-models``, and its report."""

import io
import os
import shutil
import subprocess
import sys

import numpy as np
import openpyxl
import pandas as pd
import pytest
from click.testing import CliRunner

import ppl_models as ppl
from ppl_models.cli import main

PENGUINS = ppl.datasets.load_penguins()


def run(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ppl.Warped(ppl.Mixture(3, n_init=3), random_state=0).fit(PENGUINS).save("model.ppl")
    PENGUINS.to_csv("data.csv", index=False)
    return tmp_path


def test_help_waits_for_no_large_library():
    code = "import sys, ppl_models.cli; sys.exit(bool({'torch', 'pandas', 'numpy'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_demo(tmp_path):
    result = run("demo", "-o", tmp_path, "--time-budget", 3)
    assert pd.read_csv(io.StringIO(result.stdout))["species"].tolist() == ["Gentoo"] * 5
    assert "Filled 19 gaps." in result.stderr
    filled = pd.read_csv(tmp_path / "filled.csv")
    pd.testing.assert_frame_equal(filled.where(PENGUINS.notna()), PENGUINS, check_dtype=False)
    assert (tmp_path / "penguins.html").read_text().count("<img") >= 3
    assert pd.read_csv(tmp_path / "scores.csv")["p_value"].between(0, 1).all()


@pytest.mark.parametrize("source", ["csv", "tsv", "xlsx", "parquet"])
@pytest.mark.parametrize("target", ["csv", "xlsx", "parquet"])
def test_every_format_gives_what_python_does(source, target, folder):
    X, model = PENGUINS[:12].assign(id=[f"{i:03d}" for i in range(12)]).iloc[:, ::-1], ppl.load("model.ppl")
    writers = {"xlsx": X.to_excel, "parquet": X.to_parquet, "tsv": lambda *a, **k: X.to_csv(*a, sep="\t", **k)}
    writers.get(source, X.to_csv)(f"in.{source}", index=False)
    readers = {"xlsx": lambda path: pd.read_excel(path, dtype={"id": str}), "parquet": pd.read_parquet}
    read = readers.get(target, lambda path: pd.read_csv(path, dtype={"id": str}))
    scores = X.assign(log_likelihood=model.score_samples(X), p_value=model.anomaly_pvalues(X))
    for command, expected in {"impute": model.impute(X), "score": scores}.items():
        assert run(command, "model.ppl", f"in.{source}", "-o", f"out.{target}").stdout == ""
        pd.testing.assert_frame_equal(
            read(f"out.{target}").convert_dtypes(), expected.convert_dtypes(), check_dtype=False
        )


def test_a_messy_file_gives_the_clean_files_model(folder):
    X = PENGUINS.assign(ring=[f"{i:04d}" for i in range(344)], seen=pd.date_range("2007-11-01", periods=344))
    X.to_csv("clean.csv", index=False)
    text = X.to_csv(index=False, sep=";", decimal=",", na_rep=" n/a ", date_format="%d.%m.%Y")
    (folder / "messy.csv").write_text("\ufeffPenguins\n\n" + text.replace("\nGentoo", "\n\nGentoo"))
    for name in ("clean", "messy"):
        result = run(
            "fit",
            f"{name}.csv",
            "-o",
            f"{name}.ppl",
            "--model",
            "gaussian",
            "--no-report",
            "--type",
            "species=ignore",
            "--type",
            "island=ignore",
        )
        assert "'ring' (an identifier or free text); 'seen' (a date)" in result.stderr
    np.testing.assert_array_equal(*(ppl.load(f"{name}.ppl").score_samples(X) for name in ("clean", "messy")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("impute model.ppl data.csv -o data.csv", "also an input"),
        ("impute model.ppl data.csv -o link.csv", "also an input"),
        ("fit data.csv -o ./data.csv", "also an input"),
        ("fit data.csv -o same.html", "another output"),
        ("fit data.csv -o absent/model.ppl", "does not exist"),
        ("fit data.csv", "Missing option"),
        ("fit data.csv -o new.ppl --type weight=real", "no column 'weight'"),
        ("fit data.csv -o new.ppl --model forest", "no model 'forest'"),
        ("impute model.ppl new.csv -o kept.csv", "line 3: column 'island' holds 'Anvers'"),
        ("score model.ppl narrow.csv -o kept.csv", "no column 'sex'"),
        ("score data.csv data.csv", "not a model"),
        ("score model.ppl absent.csv", "no file at absent.csv"),
        ("sample model.ppl --given species=Emperor -o kept.csv", "no category 'Emperor'"),
        ("sample model.ppl -o rows.json", "not .json"),
        ("query model.ppl", "not a network"),
        ("nonsense", "No such command"),
    ],
)
def test_an_error_is_one_line_and_loses_nothing(arguments, message, folder):
    PENGUINS.assign(island=PENGUINS["island"].mask(PENGUINS.index == 1, "Anvers")).to_csv("new.csv", index=False)
    PENGUINS.drop(columns="sex").to_csv("narrow.csv", index=False)
    (folder / "kept.csv").write_text("kept")
    os.link("data.csv", "link.csv")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    result = run(*arguments.split())
    assert result.exit_code
    assert message in result.stderr.splitlines()[-1]
    assert len([line for line in result.stderr.splitlines() if not line.startswith("Read ")]) == 1
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_file_is_streamed_and_all_its_rows_count(suffix, folder, monkeypatch):
    """The file comes in dozens of blocks, of which only the last has the rare label and the large numbers."""
    for module in ("layout", "parquet"):
        monkeypatch.setattr(f"ppl_models.io.sheets.{module}.BLOCK_CELLS", 3000)
    monkeypatch.setattr("ppl_models.workflow.auto._MOST_SURVEYED", 2000)
    monkeypatch.setattr("ppl_models.workflow.race._MOST_ENTRIES", 2)  # this ends the race, not the clock
    n = 40_000
    x = (np.random.default_rng(0).normal(size=n) + 10 * (np.arange(n) >= n - 500)).round(3)
    X = pd.DataFrame({"row": range(n), "x": x, "label": ["a", "b"] * (n // 2 - 1) + ["a", "rare"]})
    getattr(X.mask(np.arange(3 * n).reshape(n, 3) % 30 == 1), f"to_{suffix}")(f"big.{suffix}", index=False)
    result = run("fit", f"big.{suffix}", "-o", "big.ppl", "--model", "Mixture", "--time-budget", 900, "--no-report")
    model = ppl.load("big.ppl")
    assert "Read 40,000 rows of 3 columns, with 4,000 gaps." in result.stderr
    assert (model.left_out_, model.schema_.columns[1].categories) == ({"row": "an identifier"}, ("a", "b", "rare"))
    assert (model.sample(100_000, random_state=0)["x"] > 6).mean() == pytest.approx(500 / n, abs=0.002)
    assert "fitted to a sample" not in result.stderr
    run("impute", "big.ppl", f"big.{suffix}", "-o", f"out.{suffix}")
    filled = getattr(pd, f"read_{suffix}")(f"out.{suffix}")
    assert filled.notna().all().all()
    pd.testing.assert_frame_equal(filled[X.index % 10 > 0], X[X.index % 10 > 0])


def test_a_query_is_bayes_rule(folder):
    states = {"rain": ["no", "yes"], "wet": ["dry", "a=b"]}
    tables = {"rain": [0.8, 0.2], "wet": [[0.9, 0.1], [0.1, 0.9]]}
    net = ppl.BayesianNetwork.from_params([("rain", "wet")], tables, states)
    net.write("net.bif")
    net.save("net.ppl")
    for path in ("net.bif", "net.ppl"):
        found = pd.read_csv(io.StringIO(run("query", path, "rain", "--given", "wet=a=b").stdout))
        assert found.to_numpy().tolist() == [
            ["rain", "no", pytest.approx(8 / 26)],
            ["rain", "yes", pytest.approx(18 / 26)],
        ]


def test_a_label_never_becomes_a_formula(folder):
    ppl.Categorical.from_params([[1.0]], columns=["@name"], categories=[["=1+1"]]).save("odd.ppl")
    assert run("sample", "odd.ppl", "-n", 1).stdout.split() == ["'@name", "'=1+1"]
    run("sample", "odd.ppl", "-n", 1, "-o", "odd.xlsx")
    cell = openpyxl.load_workbook("odd.xlsx").active["A2"]
    assert (cell.value, cell.data_type) == ("=1+1", "s")
    run("sample", "odd.ppl", "-n", 1, "-o", "odd.csv")
    assert pd.read_csv(io.StringIO(run("score", "odd.ppl", "odd.csv").stdout))["log_likelihood"].tolist() == [0]


HOSTILE = ["<script>document.title='x'</script>", "<img src=x onerror=\"document.title='x'\">", r"$\bad{$", "a&amp;b"]


@pytest.mark.skipif(not shutil.which("chromedriver"), reason="needs Chromium and its driver")
def test_the_report_in_a_browser_shows_hostile_names_as_text(tmp_path):
    from selenium import webdriver

    X = PENGUINS[["species", "bill_length_mm", "body_mass_g", "sex"]].set_axis(HOSTILE, axis=1)
    X.replace({"Adelie": "</td><b>", "male": "_$"}).to_csv(tmp_path / "<i>.csv", index=False)
    assert run("fit", tmp_path / "<i>.csv", "-o", tmp_path / "m.ppl", "--time-budget", 2).exit_code == 0
    options = webdriver.ChromeOptions()
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*flags.split(), "disable-sync", *["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)]:
        options.add_argument(f"--{flag}")
    with webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver"))) as browser:
        browser.get((tmp_path / "m.html").as_uri())
        assert browser.title == "A model of <i>.csv"
        assert not browser.find_elements("css selector", "script, b, i, img:not([src^='data:image/png'])")
        assert browser.execute_script("return [...document.images].every(image => image.naturalWidth > 0)")
        assert all(name in browser.find_element("tag name", "body").text for name in [*HOSTILE, "</td><b>"])
        assert len(browser.find_elements("tag name", "h2")) == 6


def test_a_category_that_sounds_like_a_total_is_data(folder):
    X = pd.DataFrame({"rating": ["good", "average", "poor"] * 9, "x": np.linspace(1, 2, 27)})
    ppl.Mixture().fit(X).save("m.ppl")
    (folder / "in.csv").write_text("rating,x\ngood,1.5\npoor,\naverage,\n")
    assert run("impute", "m.ppl", "in.csv").stdout == "rating,x\ngood,1.5\npoor,1.5\naverage,1.5\n"


@pytest.mark.parametrize("target", ["csv", "xlsx", "parquet"])
@pytest.mark.parametrize("dtype", ["UInt64", "Int64"])
def test_long_identifiers_keep_every_digit(target, dtype, folder):
    PENGUINS[:3].assign(key=pd.array([2**60 + 1, 2**60 + 2, None], dtype)).to_parquet("in.parquet")
    run("score", "model.ppl", "in.parquet", "-o", path := f"out.{target}")
    read = {"csv": pd.read_csv, "xlsx": pd.read_excel}.get(target)
    found = read(path, dtype=str) if read else pd.read_parquet(path)
    assert list(map(int, found["key"][:2])) == [2**60 + 1, 2**60 + 2]


@pytest.mark.parametrize("target", ["xlsx", "parquet"])
def test_a_workbooks_other_numbers_and_dates_keep_their_types(target, folder):
    X = PENGUINS[:3].assign(amount=[1200.5, 3, None], day=pd.date_range("2020-01-01", periods=3), code="007")
    X.to_excel("in.xlsx", index=False)
    run("score", "model.ppl", "in.xlsx", "-o", path := f"out.{target}")
    found = pd.read_excel(path, dtype=object) if target == "xlsx" else pd.read_parquet(path)
    assert found.loc[0, ["amount", "day", "code"]].tolist() == [1200.5, pd.Timestamp("2020-01-01"), "007"]


def test_numbers_that_a_workbook_holds_as_text_are_filled_alike(folder):
    ppl.Gaussian.from_params([49.5], [[1]], columns=["share"]).save("m.ppl")
    pd.DataFrame({"name": ["a", "b", "c"], "share": ["50.6%", None, "48.1%"]}).to_excel("in.xlsx", index=False)
    run("impute", "m.ppl", "in.xlsx", "-o", "out.xlsx")
    assert pd.read_excel("out.xlsx")["share"][1] == "49.5%"


@pytest.mark.parametrize("name", ["bird", None])
def test_a_parquet_files_index_stays_its_index(name, folder):
    (X := PENGUINS[:3].set_axis(pd.Index(["c", "a", "b"], name=name))).to_parquet("in.parquet")
    run("score", "model.ppl", "in.parquet", "-o", "out.parquet")
    pd.testing.assert_index_equal(pd.read_parquet("out.parquet").index, X.index)
