"""Files as people save them."""

import io

import numpy as np
import openpyxl
import pandas as pd
import pytest

from ppl_models.io.columns import Column
from ppl_models.io.sheets import Reading, open_sheet

CLEAN = "id,kind,mass,pain,n\n007,cat,1.5,None,3\n008,dog,,Mild,\n009,cat,1200.25,,-4\n"
EXPECTED = {
    "id": ["007", "008", "009"],
    "kind": ["cat", "dog", "cat"],
    "mass": [1.5, None, 1200.25],
    "pain": ["None", "Mild", None],
    "n": [3, None, -4],
}
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
VARIANTS = {
    "clean": CLEAN,
    "semicolons": EUROPEAN,
    "thousands": EUROPEAN.replace("1200", "1.200"),
    "quoted thousands": CLEAN.replace("1200.25", '"1,200.25"'),
    "currency": CLEAN.replace("1.5", "$1.5").replace("1200", "$1200").replace("-4", "\u22124"),
    "tabs": CLEAN.replace(",", "\t"),
    "mark and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac": CLEAN.replace("\n", "\r"),
    "title": "Pets, 2024\nby the clinic\n\n" + CLEAN,
    "padded title": "Pets;;;;\n;;;;\n" + EUROPEAN,
    "empty rows": CLEAN.replace("\n008", "\n\n,,,,\n008") + "\n\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "padding": CLEAN.replace(",", " , "),
    "quotes": "".join('"' + line.replace(",", '","') + '"\n' for line in CLEAN.splitlines()),
    "gaps": CLEAN.replace("dog,,Mild,", "dog,None,Mild,N/A").replace("25,,", "25,?,"),
    "case": CLEAN.replace("009,cat", "009,CAT."),
    "accounts": CLEAN.replace("-4", "4-"),
    "fenced": "```csv\n" + CLEAN + "```\n",
    "ruled": CLEAN + "----------\n",
    "footer": CLEAN + "Total,,1201.75,,-1\n\nSource: the clinic\n",
    "no last newline": CLEAN.rstrip(),
}
COLUMNS = [Column("mass", "real"), Column("pain", "binary", "object", ("Mild", "None")), Column("N", "integer")]


def sheet(tmp_path, text, name="table.csv", **reading):
    (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
    return open_sheet(tmp_path / name, Reading(**reading))


def read(table):
    return pd.concat(table.frames({}))


def cells(frame):
    return frame.astype(object).where(frame.notna(), None).to_dict("list")


def filled(table):
    out = io.BytesIO()
    table.write_filled(out, COLUMNS, lambda frame: frame.fillna({"mass": 2.5, "pain": "None", "N": 7}))
    return out.getvalue()


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_reads_as_the_clean_file(variant, tmp_path):
    assert cells(read(sheet(tmp_path, VARIANTS[variant]))) == EXPECTED


@pytest.mark.parametrize("variant", VARIANTS)
def test_filling_changes_no_other_character(variant, tmp_path):
    before = VARIANTS[variant]
    after = filled(sheet(tmp_path, before)).decode()
    complete = EXPECTED | {"mass": [1.5, 2.5, 1200.25], "pain": ["None", "Mild", "None"], "n": [3, 7, -4]}
    assert cells(read(sheet(tmp_path, after))) == complete
    separator = sheet(tmp_path, before).separator
    pairs = zip(
        *(text.replace("\r", "\n").replace("\n", separator).split(separator) for text in (before, after)), strict=True
    )
    changed = [(old, new) for old, new in pairs if old != new]
    assert len(changed) == 3
    assert all(old.strip(' "') in ("", "None", "N/A", "?") for old, _ in changed)
    assert changed[0][1] == {";": "2,5"}.get(separator, "$2.5" if variant == "currency" else "2.5")


@pytest.mark.parametrize("seed", range(20))
def test_any_text_beside_the_gaps_survives(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("ppl_models.io.sheets.layout.BLOCK_CELLS", 1)
    rng = np.random.default_rng(seed)
    notes = ["x" + "".join(rng.choice(list('a,;"\n é'), 6)) + "x" for _ in range(700)]
    frame = pd.DataFrame({"note": notes, "mass": rng.normal(size=700).round(2), "pain": "Mild", "N": 1})
    frame = frame.assign(mass=frame["mass"].mask(rng.random(700) < 0.3))
    options = [{"sep": ","}, {"sep": ";", "decimal": ","}, {"sep": "\t"}][seed % 3]
    after = filled(sheet(tmp_path, frame.to_csv(index=False, **options)))
    pd.testing.assert_frame_equal(pd.read_csv(io.BytesIO(after), **options), frame.fillna(2.5))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no table"),
        ("a,b\n", "no rows"),
        ("1.5,2\n3,4\n", "line 1: this looks like data"),
        ("a,a\n1,2\n", "names 'a' twice"),
        ("a,b,c\n1,2,3\n1,2,3,4\n1,2,3\n", "line 3: it has 4 cells"),
        ('a,b\n1,"x\n2,y\n', "line 2: a quoted cell"),
        ("a;b\n1,234;x\n5;y\n", "'1,234'.*--decimal"),
        ("a;b\n1.234;x\n5;y\n", "'1.234'.*--decimal"),
        ("a,b\n" + "1.5,x\n" * 9 + "<5,x\n", "line 11: column 'a' should hold numbers, but holds '<5'"),
        ("a;b\n" + "1.5;x\n" * 9 + "2,5;x\n", "line 11: column 'a' should hold numbers"),
        ("a,b\nEU,1\nNA,2\n", "'NA'.*--missing"),
        ("a,b\né,1\n".encode("cp1252"), "--encoding"),
        ("a,b\né,1\n".encode("utf-16-le"), "--encoding"),
    ],
)
def test_what_is_in_doubt_is_named(text, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(sheet(tmp_path, text))


def test_options_settle_the_doubt(tmp_path):
    table = sheet(
        tmp_path, "a;b;c\n1,234;NA;é\n-99;EU;e\n".encode("cp1252"), decimal=",", missing=["-99"], encoding="cp1252"
    )
    assert cells(read(table)) == {"a": [1.234, None], "b": ["NA", "EU"], "c": ["é", "e"]}


def test_short_codes_keep_their_case(tmp_path):
    assert cells(read(sheet(tmp_path, "gene,rh\nAA,+\nAa,-\naa,+\n"))) == {
        "gene": ["AA", "Aa", "aa"],
        "rh": list("+-+"),
    }


def test_a_workbook_keeps_its_other_cells_and_sheets(tmp_path):
    book = openpyxl.Workbook()
    for row in [["Pets"], [], [*EXPECTED, "twice"], *([*row, "=C4*2"] for row in zip(*EXPECTED.values()))]:
        book.active.append(row)
    book.active["C5"].number_format = "0.000"
    book.create_sheet("notes").append(["kept", "too"])
    book.save(tmp_path / "pets.xlsx")
    with pytest.raises(ValueError, match=r"'notes'.*--sheet"):
        open_sheet(tmp_path / "pets.xlsx")
    table = open_sheet(tmp_path / "pets.xlsx", Reading(sheet="Sheet"))
    assert cells(read(table)) == EXPECTED | {"twice": [None] * 3}
    after = openpyxl.load_workbook(io.BytesIO(filled(table)))
    assert [cell.value for cell in after["Sheet"][5]] == ["008", "dog", 2.5, "Mild", 7, "=C4*2"]
    assert (after["Sheet"]["C5"].number_format, after["notes"]["A1"].value) == ("0.000", "kept")


def test_a_parquet_file_keeps_its_types(tmp_path):
    frame = pd.DataFrame(EXPECTED, pd.Index([5, 3, 9], name="key")).astype(
        {"mass": "float32", "pain": "category", "n": "Int16"}
    )
    frame = frame.assign(day=pd.date_range("2020-01-01", periods=3, tz="UTC"), tags=[[1], [], None])
    frame.to_parquet(tmp_path / "pets.parquet")
    after, before = (
        pd.read_parquet(io.BytesIO(filled(open_sheet(tmp_path / "pets.parquet")))),
        pd.read_parquet(tmp_path / "pets.parquet"),
    )
    pd.testing.assert_frame_equal(after, before.fillna({"mass": 2.5, "pain": "None", "n": 7}), check_categorical=False)


def test_one_column_of_decimal_commas(tmp_path):
    assert read(sheet(tmp_path, "mass\n50,63\nNA\n-49,3\n50,63\n"))["mass"].dropna().tolist() == [50.63, -49.3, 50.63]
    with pytest.raises(ValueError, match="looks like data"):
        sheet(tmp_path, "50,63\n49,34\n")


def test_a_last_row_with_other_words_is_no_total(tmp_path):
    assert len(read(sheet(tmp_path, "rating,town,x\ngood,Ely,1\npoor,Rye,2\naverage,Ely,3\n"))) == 3


@pytest.mark.parametrize("header", ["town,2010,2020", "0,1,2", "0,7,28"])
def test_years_and_rising_numbers_are_names(header, tmp_path):
    assert sheet(tmp_path, f"{header}\n5,3,1\n2,2,2\n").names == header.split(",")


def test_a_lone_column_of_counts_needs_a_name(tmp_path):
    with pytest.raises(ValueError, match="looks like data"):
        sheet(tmp_path, "13\n14\n8\n")
