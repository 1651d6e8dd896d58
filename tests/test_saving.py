import os
import subprocess
import sys

import fuzz
import numpy as np
import pandas as pd
import polars
import pyarrow as pa
import pytest
import safetensors.torch
import torch
from keepsakes import FOLDER, MAKERS, answers, opened

import ppl_models as ppl
from ppl_models.io import modelfile


@pytest.fixture
def saved(tmp_path):
    model = ppl.Mixture(2, random_state=0, prior={"mean_precision": np.float64(0.1)}).fit(ppl.datasets.load_penguins())
    model.save(tmp_path / "model.ppl")
    return model, tmp_path / "model.ppl"


def test_a_fresh_process_gives_the_same_scores(saved):
    model, path = saved
    code = "import sys, ppl_models as ppl; print(ppl.load(sys.argv[1]).score(ppl.datasets.load_penguins()))"
    printed = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True).stdout
    assert float(printed) == model.score(ppl.datasets.load_penguins())


def test_the_file_holds_no_training_cell(tmp_path):
    X = np.random.default_rng(0).normal(size=(101, 3))
    ppl.GaussianMixture(2, random_state=0).fit(X).save(tmp_path / "m")
    content = (tmp_path / "m").read_bytes()
    assert not any(cell.tobytes() in content for cell in X.ravel())


def test_changing_an_option_does_not_change_what_is_saved(saved):
    model, path = saved
    model.set_params(n_components=5, covariance_type="diag").save(path)
    np.testing.assert_array_equal(ppl.load(path).covariances_, model.covariances_)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-9], "truncated"),
        (lambda content: b"", "not a model"),
        (lambda content: b"species,island\nAdelie,Dream\n", "not a model"),
        (lambda content: safetensors.torch.save({"a": torch.ones(1)}), "not a model saved by ppl_models"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "damaged"),
        (lambda content: content.replace(b"Adelie", b"Adelia"), "damaged"),
        (lambda content: content.replace(b'"format_version":"1"', b'"format_version":"9"'), "version 9.*Upgrade"),
    ],
)
def test_a_bad_file_is_named(saved, damage, message):
    _, path = saved
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=message):
        ppl.load(path)


def test_parameters_of_the_wrong_shape_are_refused(saved):
    _, path = saved
    record, tensors = modelfile.read(path)
    modelfile.write(path, record, tensors | {"params.means": torch.zeros(2, 1).double()})
    with pytest.raises(ValueError, match="do not suit"):
        ppl.load(path)


def test_a_failed_write_leaves_the_old_file(saved, monkeypatch):
    model, path = saved
    before = path.read_bytes()

    def full_disk(_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match="No space"):
        model.save(path)
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*/*.ppl")), ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_model_that_was_saved_earlier_gives_the_same_answers(path):
    model, X, kept = opened(path)
    found = answers(path.stem, model, X)
    assert found.keys() == kept.keys()
    for key, values in kept.items():  # p-values rest on simulated rows
        np.testing.assert_allclose(found[key], values, rtol=1e-5, atol=0.1 if key == "pvalues" else 1e-7, err_msg=key)


def test_every_model_has_a_file_of_this_version():
    paths = [FOLDER / f"version{modelfile.FORMAT_VERSION}" / f"{name}.ppl" for name in MAKERS]
    assert {modelfile.read(path)[0]["model"] for path in paths} == {
        name for name in ppl.__all__ if hasattr(getattr(ppl, name), "fit")
    }


def test_damaged_models_and_networks_get_clear_errors():
    """In a process of its own, so that a crash in a compiled kernel shows as a failure."""
    run = subprocess.run([sys.executable, fuzz.__file__, "200", "0"], capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr[-2000:]


def test_a_warp_that_would_index_past_its_members_tables_is_refused(tmp_path):
    record, tensors = modelfile.read(FOLDER / "version1/Warped.ppl")
    modelfile.write(tmp_path / "m", record, tensors | {"warp.low": torch.tensor([-1e30, 1, 0]).double()})
    with pytest.raises(ValueError, match="does not suit its columns"):
        ppl.load(tmp_path / "m")


def unusual_frames():
    X = ppl.datasets.load_penguins()[["species", "sex", "bill_depth_mm"]]
    days = pd.date_range("2020-01-01", periods=2, tz="Europe/Paris")
    yield polars.from_pandas(X.assign(species=X["species"].astype("category"), is_deep=X["bill_depth_mm"] > 17))
    yield X.assign(is_gentoo=pd.get_dummies(X["species"], sparse=True)["Gentoo"]).astype({"bill_depth_mm": "Sparse"})
    yield X.assign(
        sex=pd.array(pa.array(X["sex"]).dictionary_encode(), pd.ArrowDtype(pa.dictionary(pa.int32(), pa.string()))),
        bill_depth_mm=pd.arrays.ArrowExtensionArray(pa.array(X["bill_depth_mm"]).cast(pa.decimal128(8, 1))),
    )
    yield X.assign(day=pd.Categorical(days.repeat(172)))


@pytest.mark.parametrize("X", list(unusual_frames()), ids=["polars", "sparse", "arrow", "zone"])
@pytest.mark.parametrize("model", [ppl.Mixture(), ppl.Warped(ppl.Mixture())], ids=repr)
def test_unusual_dtypes_are_sampled_imputed_and_loaded(model, X, tmp_path):
    model.fit(X).save(tmp_path / "m")
    assert (copy := ppl.load(tmp_path / "m")).sample(9, random_state=0).equals(model.sample(9, random_state=0))
    assert not copy.to_tensor(copy.impute(X)).isnan().any()
    assert len(getattr(copy, "member_", copy).sample(2)) == 2
