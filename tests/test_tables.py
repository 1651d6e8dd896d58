"""Frames, arrays and tensors in; names, labels and dtypes out; clear errors for the rest."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from polars.testing import assert_frame_equal

import ppl_models as ppl


@pytest.fixture(scope="module")
def penguins():
    return ppl.datasets.load_penguins()


@pytest.fixture(scope="module")
def model(penguins):
    return ppl.Mixture(3, random_state=0).fit(penguins)


def with_gaps(frame):
    return frame.mask(np.random.default_rng(1).random(frame.shape) < 0.15)


@pytest.fixture
def every_dtype():
    rng, n = np.random.default_rng(0), 200
    frame = pd.DataFrame(
        {
            "float32": rng.normal(size=n).astype("float32"),
            "Float64": pd.array(rng.normal(size=n), "Float64"),
            "Int16": pd.array(rng.integers(500, size=n), "Int16"),
            "codes": rng.choice([2, 10, 30], n),
            "boolean": pd.array(rng.random(n) < 0.5, "boolean"),
            "object": pd.Series(rng.random(n) < 0.5, dtype=object),
            "text": rng.choice(["None", "NA", "ü"], n),
            "ordered": pd.Categorical(rng.choice(["low", "high"], n), ["low", "mid", "high"], ordered=True),
            "binned": pd.cut(rng.normal(size=n), 3),
            ("a", 1): rng.integers(2, size=n),
        }
    )
    return with_gaps(frame).assign(whole=rng.integers(200, size=n).astype("uint8"), plain=rng.random(n) < 0.5)


def test_dtypes_and_labels_come_back(every_dtype, tmp_path):
    ppl.Mixture(2, random_state=0).fit(every_dtype).save(tmp_path / "m")
    model = ppl.load(tmp_path / "m")
    for out in (model.sample(300), model.impute(every_dtype), model.impute(every_dtype, 1)[0]):
        pd.testing.assert_series_equal(out.dtypes, every_dtype.dtypes)
        assert not out.isna().any().any()
        for name in ("codes", "boolean", "object", "text"):
            assert set(out[name]) == set(every_dtype[name].dropna())
        assert all(isinstance(value, bool) for value in out["object"])
    pd.testing.assert_frame_equal(
        model.impute(every_dtype).mask(every_dtype.isna()), every_dtype.mask(every_dtype.isna())
    )


def test_polars_gives_what_pandas_gives(penguins, model):
    frame = pl.DataFrame(
        {name: penguins[name].astype(object).where(penguins[name].notna(), None).tolist() for name in penguins}
    )
    frame = frame.cast(
        {"species": pl.Enum(["Adelie", "Chinstrap", "Gentoo"]), "island": pl.Categorical, "body_mass_g": pl.Int32}
    )
    other = ppl.Mixture(3, random_state=0).fit(frame)
    np.testing.assert_allclose(other.score_samples(frame), model.score_samples(penguins))
    filled = other.impute(frame)
    assert other.sample(5).schema == filled.schema == frame.schema
    assert filled["sex"].to_list() == model.impute(penguins)["sex"].tolist()
    assert_frame_equal(filled.filter(frame["sex"].is_not_null()), frame.drop_nulls())
    assert other.predict(frame).to_list() == model.predict(penguins).tolist()
    assert other.inverse_transform(other.transform(frame)).shape == other.denoise(frame, 0.1).shape == frame.shape


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_tensors(dtype):
    x = torch.randn(50, 3, dtype=dtype)
    x[0, 0] = torch.nan
    model = ppl.GaussianMixture(2, random_state=0).fit(x.clone().requires_grad_())
    filled = model.impute(x)
    assert filled.dtype == dtype
    assert torch.equal(filled[1:], x[1:])
    assert isinstance(model.sample(2), torch.Tensor)
    assert isinstance(model.score_samples(x), np.ndarray)


def test_arrays_keep_their_labels():
    assert set(ppl.Categorical().fit(np.array([[5], [7], [7]])).sample(99, random_state=0).ravel()) == {5, 7}
    assert ppl.Bernoulli().fit(np.array([True, False])).sample(3).dtype == bool
    assert ppl.Categorical().fit([["a", 1], ["a", np.nan], [None, 1]]).impute([[np.nan, None]]).tolist() == [["a", 1]]
    masked = np.ma.masked_equal([1, 3, -9], -9)
    assert ppl.Gaussian(prior=None).fit(masked).impute(masked).tolist() == pytest.approx([1, 3, 2])


def test_a_series_is_one_column():
    flips = pd.Series(["heads", "tails", None, "tails"], index=list("abcd"), name="flip")
    model = ppl.Bernoulli().fit(flips)
    pd.testing.assert_series_equal(model.impute(flips), flips.fillna("tails"))
    assert model.sample(2).name == "flip"


def test_the_input_is_never_written_to_or_kept():
    X = np.random.default_rng(0).normal(size=(900, 40))
    X[0, 0], X.flags.writeable = np.nan, False
    model, twin = (ppl.Gaussian(random_state=0).fit(data) for data in (X, X.copy()))
    assert not np.shares_memory(model.impute(X), X)
    assert not np.shares_memory(model.to_tensor(X).numpy(), X)
    X.flags.writeable = True
    X[:] = 0
    np.testing.assert_array_equal(model.anomaly_pvalues(np.ones((1, 40))), twin.anomaly_pvalues(np.ones((1, 40))))


def test_columns_are_matched_by_name(penguins, model):
    shuffled = penguins.iloc[:, ::-1].assign(extra="?")
    np.testing.assert_array_equal(model.score_samples(shuffled), model.score_samples(penguins))
    pd.testing.assert_frame_equal(model.impute(shuffled)[penguins.columns], model.impute(penguins))
    with pytest.raises(ValueError, match=r"lacks the columns \['sex'\]"):
        model.score_samples(penguins.drop(columns="sex"))


def test_a_column_of_gaps_takes_the_trained_labels(penguins, model):
    assert model.impute(penguins[:1].assign(species=np.nan, body_mass_g=None))["species"].tolist() == ["Adelie"]


@pytest.mark.parametrize("estimator", [ppl.Mixture(), ppl.Categorical(), ppl.Gaussian()], ids=repr)
@pytest.mark.parametrize(
    ("values", "what"),
    [
        (np.arange(1, 61), "an identifier"),
        ([f"P{i:03}" for i in range(60)], "an identifier"),
        ([f"{i * 7:05}" for i in range(60)], "an identifier"),
        ([f"seen near nest {i % 50}" for i in range(60)], "an identifier or free text"),
        (pd.date_range("2020-01-01", periods=60), "a date"),
        (["2020-01-31", "2020-02-29"] * 30, "a date"),
        (["31/01/2020", "29 Feb 2020"] * 30, "a date"),
    ],
)
def test_what_is_not_a_variable_is_named(estimator, values, what):
    frame = pd.DataFrame({"size": [1, 2, 4] * 20, "odd": values})
    with pytest.raises(ValueError, match=f"'odd' looks like {what}.*column_types"):
        estimator.fit(frame)
    model = type(estimator)(column_types={"odd": "ignore"}).fit(frame)
    pd.testing.assert_frame_equal(model.impute(frame), frame)
    assert list(model.sample(1)) == ["size"]


def test_a_frequency_table_is_not_taken_for_identifiers():
    words = pd.DataFrame({"word": [f"w{i}" for i in range(30)], "age": np.arange(30)})
    model = ppl.Categorical(prior=None).fit(words, sample_weight=np.arange(2, 32))
    assert model.score(words[:1].assign(age=None)) == pytest.approx(np.log(2 / 495))


def test_types_are_detected():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {
            "a": rng.normal(size=500),
            "b": rng.poisson(2, 500),
            "c": rng.integers(1, 6, 500),
            "d": rng.integers(18, 90, 500),
        }
    )
    assert ppl.Mixture().fit(with_gaps(frame)).schema_.kinds == {
        "a": "real",
        "b": "count",
        "c": "categorical",
        "d": "real",
    }


def test_a_new_category(penguins, model):
    stranger = penguins[:1].assign(species="Emperor")
    with pytest.raises(ValueError, match="'species' holds 'Emperor'"):
        model.score_samples(stranger)
    with pytest.raises(ValueError, match="1 holds 9"):
        ppl.Categorical().fit([[0, 1], [1, 2]]).score_samples([[0, 9]])
    declared = penguins.astype({"species": pd.CategoricalDtype(["Adelie", "Chinstrap", "Gentoo", "Emperor"])})
    assert np.isfinite(ppl.Mixture(3, random_state=0).fit(declared).score(stranger))


@pytest.mark.parametrize(
    ("estimator", "values", "message"),
    [
        (ppl.Bernoulli(), np.arange(0, 255, 5), "'bad' must hold 0 and 1.*Threshold"),
        (ppl.Bernoulli(), [0, 255], "'bad' must hold 0 and 1"),
        (ppl.Gaussian(), [1.0, np.inf], "'bad' holds inf.*NaN"),
        (ppl.Mixture(), [1.0, 2.0, np.inf] * 9, "'bad' holds inf.*NaN"),
        (ppl.Gaussian(), [1.5, "oops"], "'bad' must hold numbers, but holds 'oops'.*to_numeric"),
        (ppl.Mixture(), [str(i / 4) for i in range(40)] + ["n/a"], "'bad' looks like numbers.*'n/a'.*to_numeric"),
        (ppl.Mixture(), [i / 4 for i in range(40)] + ["n/a"], "'bad' looks like numbers.*'n/a'.*to_numeric"),
        (ppl.Mixture(), [1.5, 2.25, 3.1, "n/a"], "'bad' looks like numbers.*'n/a'.*to_numeric"),
        (ppl.Mixture(column_types="count"), [1, -1], "'bad' is a count but holds -1"),
        (ppl.LatentClass(), np.linspace(0, 1, 50), "'bad' holds 50 different numbers"),
        (ppl.Gaussian(column_types={"bad": "count"}), [1, 2], "Mixture takes every type"),
        (ppl.Gaussian(column_types={"typo": "real"}), [1, 2], "names 'typo'"),
        (ppl.Gaussian(method="nuts"), [1, 2], "method must be one of"),
        (ppl.GaussianMixture(0), [1, 2], "n_components must be a whole number"),
        (ppl.GaussianMixture(1, "round"), [1, 2], "covariance_type must be one of"),
        (ppl.Gaussian(prior={"alpha": 1}), [1, 2], "hyperparameters are"),
        (ppl.Gaussian(prior={"covariance": -1}), [1, 2], "must be positive"),
        (ppl.Gaussian(device="nowhere"), [1, 2], "device='nowhere'"),
    ],
)
def test_bad_input_is_named(estimator, values, message):
    with pytest.raises(ValueError, match=message):
        estimator.fit(pd.DataFrame({"bad": values}))


def test_a_zero_weight_deletes_the_row_and_its_category():
    model = ppl.Categorical().fit(pd.DataFrame({"a": ["x", "y", "z"]}), sample_weight=[1, 2, 0])
    assert model.categories_ == [["x", "y"]]


def test_comments_are_free_text_even_if_some_repeat():
    comments = ["The nest was never full."] * 30 + [f"No blood was taken on day {day}." for day in range(4)]
    with pytest.raises(ValueError, match="free text"):
        ppl.Mixture().fit(pd.DataFrame({"comment": comments}))
