"""BIF and UAI files."""

import gzip

import numpy as np
import pytest
from nets import asia, every_state, random_bayesian, random_markov

import ppl_models as ppl

CLEAN = """network garden {
}
variable rain {
  type discrete [ 3 ] { <5, 5-12, 12+ };
}
variable hose {
  type discrete [ 2 ] { on, off };
}
variable wet {
  type discrete [ 2 ] { yes, no };
}
probability ( rain ) {
  table 0.5, 0.3, 0.2;
}
probability ( hose ) {
  table 0.1, 0.9;
}
probability ( wet | rain, hose ) {
  (<5, on) 0.7, 0.3;
  (<5, off) 0.1, 0.9;
  (5-12, on) 0.8, 0.2;
  (5-12, off) 0.4, 0.6;
  (12+, on) 0.9, 0.1;
  (12+, off) 0.9, 0.1;
}
"""
HEAD, ROWS = CLEAN[: CLEAN.index("  (<5")], CLEAN.splitlines(True)[-7:-1]
UAI = "MARKOV\n2\n2 3\n2\n1 1\n2 0 1\n\n3\n1 1 2\n\n6\n1 2 3\n4 5 6e0\n"


def read(tmp_path, text, name="net.bif"):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.lower().endswith(".gz") else text.encode())
    return ppl.read_network(tmp_path / name)


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        HEAD + "".join(ROWS[::-1]) + "}",
        HEAD + "default 0.9 0.1;\n" + "".join(ROWS[:4]) + "}",
        HEAD + "table .7 .1 .8 .4 .9 .9 .3 .9 .2 .6 1e-1 0.1; }",
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        "// variable x {\n/* probability\n( ; */" + CLEAN.replace("0.5,", "0.5, /* half */").replace(";", "; // }"),
        CLEAN.replace("{\n", '{\n property note = "a; } // b";\n property position = (1, 2);\n'),
        CLEAN.replace("rain", '"rain"').replace("5-12", '"5-12"').replace("garden", '"my garden"'),
        CLEAN.replace(",", " ").replace("|", " "),
        CLEAN.replace(" ", "")
        .replace("\n", "")
        .replace("variable", "VARIABLE ")
        .replace("type", "Type ")
        .replace("ork", "ork "),
        CLEAN[CLEAN.index("probability") :] + CLEAN[: CLEAN.index("probability")],
    ],
)
def test_spellings_of_one_network(text, tmp_path):
    net = read(tmp_path, text)
    assert net.states_ == {"rain": ["<5", "5-12", "12+"], "hose": ["on", "off"], "wet": ["yes", "no"]}
    np.testing.assert_allclose(net.tables_["wet"][..., 0], [[0.7, 0.1], [0.8, 0.4], [0.9, 0.9]])


def test_names_may_hold_spaces(tmp_path):
    net = read(tmp_path, CLEAN.replace("hose", "garden hose").replace("off", "not on"), "NET.BIF.GZ")
    assert net.query("wet", {"garden hose": "not on", "rain": "<5"})["wet"]["yes"] == pytest.approx(0.1)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("0.4, 0.6;", "0.4, 0.6", "line 23: expected ';'"),
        ("0.4, 0.6", "0.4, 0.5", "line 22: .*sum to 0.9"),
        ("0.4, 0.6", "1.4, -0.4", "line 22: .*-0.4"),
        ("0.4, 0.6", "0.4", "line 22: .*needs 2 numbers"),
        ("0.4, 0.6", "0.4.1, 0.6", "line 22: .*0.4.1"),
        ("(5-12, off)", "(5-12, of)", "line 22: 'hose' has no state 'of'"),
        ("(5-12, off)", "(5-12, on)", "line 22: .*already, from line 21"),
        ("  (5-12, off) 0.4, 0.6;\n", "", r"line 18: .*lacks the row \(5-12, off\)"),
        ("| rain", "| snow", "line 18: 'snow' is not declared"),
        ("[ 3 ]", "[ 4 ]", "line 4: 'rain' must have 4"),
        ("variable wet", "variable hose", "line 9: .*twice"),
        ("probability ( hose ) {\n  table 0.1, 0.9;\n}", "", "line 6: 'hose' has no table"),
        ("( hose ) {\n  table", "( hose | wet ) {\n  default", "cycle"),
        ("0.9, 0.1;\n}", "0.9, 0.1;", "line 24: .*the end of the file"),
    ],
)
def test_a_malformed_bif_file_gets_its_line(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, CLEAN.replace(old, new))


def test_uai_tables_have_their_last_variable_fastest(tmp_path):
    net = read(tmp_path, "# a comment\n" + UAI.lower(), "net.uai.gz")
    assert net.log_partition() == pytest.approx(np.log(1 + 2 + 6 + 4 + 5 + 12))
    assert net.query([0], {1: 2}) == {0: pytest.approx({0: 1 / 3, 1: 2 / 3})}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("MARKOV", "PR", "line 1: .*MARKOV or BAYES"),
        ("2 0 1", "2 0 2", "line 6: .*from 0 to 1"),
        ("2 0 1", "2 1 1", "line 6: .*twice"),
        ("6\n1", "5\n1", "line 11: .*calls for 6"),
        ("4 5", "4 x", "line 13: .*'x'"),
        ("4 5", "4 -5", "line 13: .*-5"),
        (" 6e0", "", "line 13: the file ends"),
        ("6e0", "6\n7", "line 14: found '7' after"),
        ("MARKOV", "BAYES", "line 6: variable 1 ends two scopes"),
    ],
)
def test_a_malformed_uai_file_gets_its_line(old, new, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, UAI.replace(old, new), "net.uai")


@pytest.mark.parametrize(("text", "name"), [(CLEAN, "net.bif"), (UAI, "net.uai")], ids=["bif", "uai"])
def test_damage_gives_a_network_or_a_clear_error(text, name, tmp_path):
    rng, refused = np.random.default_rng(0), 0
    for _ in range(300):
        at = rng.integers(len(text))
        damaged = text[:at] + rng.choice([*'{}();,|"0 9-e/\n', "", "99999999999"]) + text[at + rng.integers(12) :]
        try:
            assert np.isfinite(read(tmp_path, damaged, name).log_partition())
        except ValueError as error:
            assert str(error).startswith(f"{tmp_path / name}, line ")
            refused += 1
    assert refused > 100


def odd_names():
    states = {"a b": ["<5", ">5", "_5"], 7: [False, True], ("é", 1): ["table", "variable x {", 2.5, "1"]}
    rng = np.random.default_rng(0)
    tables = {"a b": [0.2, 0.3, 0.5], 7: [1e-9, 1 - 1e-9], ("é", 1): rng.dirichlet([1] * 4, (2, 3))}
    return ppl.BayesianNetwork.from_params([(7, ("é", 1)), ("a b", ("é", 1))], tables, states)


@pytest.mark.parametrize("make", [asia, odd_names, lambda: random_bayesian(0, sizes=(2, 3, 4))])
def test_we_and_our_peers_read_the_bif_that_we_write(make, tmp_path):
    import pyagrum
    from pgmpy.readwrite import BIFReader

    (net := make()).write(path := str(tmp_path / "net.bif"))
    again, agrum, pgm = ppl.read_network(path), pyagrum.loadBN(path), BIFReader(path).get_model()
    assert (repr(again.states_), again.parents_) == (repr(net.states_), net.parents_)
    engine = pyagrum.LazyPropagation(agrum)
    for v, (name, table) in enumerate(net.tables_.items()):
        np.testing.assert_allclose(again.tables_[name], table, rtol=1e-13)
        np.testing.assert_allclose(np.moveaxis(pgm.get_cpds(agrum.variable(v).name()).values, 0, -1), table, rtol=1e-13)
        np.testing.assert_allclose(engine.posterior(v).toarray(), list(net.query([name])[name].values()), atol=1e-6)


def test_we_and_our_peers_read_the_uai_that_we_write(tmp_path):
    import pyagrum
    from pgmpy.readwrite import UAIReader

    path = str(tmp_path / "net.uai")
    for net in (random_bayesian(0), random_markov(0, zeros=0.1)):
        net.write(path)
        np.testing.assert_allclose(every_state(ppl.read_network(path))[1], every_state(net)[1], atol=1e-12)
    rng = np.random.default_rng(0)
    cliques = [(0, 1, 2), (3, 1), (2, 4, 3), (5, 6, 0), (4, 7), (8, 1, 9), (7, 9)]
    net = ppl.MarkovNetwork.from_params(cliques, [1e-7 * rng.random([2 + v % 2 for v in own]) for own in cliques])
    net.write(path)
    assert np.log(UAIReader(path).get_model().get_partition_function()) == pytest.approx(net.log_partition())
    engine = pyagrum.ShaferShenoyMRFInference(field := pyagrum.loadMRF(path))
    for v, own in zip(range(field.size()), net.query().values(), strict=True):
        np.testing.assert_allclose(engine.posterior(v).toarray(), list(own.values()), atol=1e-6)


def test_what_a_format_cannot_hold_is_refused(tmp_path):
    for name, message in [
        ("net.bif", "Bayesian networks only"),
        ("net.uai", "range of float64"),
        ("net.txt", "must end in"),
    ]:
        with pytest.raises(ValueError, match=message):
            ppl.MarkovNetwork.ising([2], 900).write(tmp_path / name)
    assert not list(tmp_path.iterdir())
