import numpy as np
import pytest

import ppl_models as ppl


def hide(X, share, rng):
    return np.where(rng.random(X.shape) < share, np.nan, X)


@pytest.mark.parametrize("model", [ppl.Gaussian(), ppl.GaussianMixture(2)], ids=repr)
def test_an_overfitted_model_is_still_calibrated(model):
    rng, rates = np.random.default_rng(0), []
    for seed in range(6):
        model.set_params(random_state=seed).fit(rng.normal(size=(100, 20)))
        rates.append([(model.anomaly_pvalues(rng.normal(size=(2000, 20))) <= level).mean() for level in (0.01, 0.1)])
    assert np.mean(rates, 0)[0] < 0.025
    assert 0.04 < np.mean(rates, 0)[1] < 0.14


@pytest.mark.parametrize("n", [1500, 6000])
def test_p_values_are_comparable_whichever_cells_are_missing(n):
    """The tails are heavier than the model's, and the columns' units differ a millionfold."""
    rng = np.random.default_rng(0)
    X = (rng.standard_t(6, size=(n + 3000, 5)) + 4 * (rng.random((n + 3000, 1)) < 0.3)) * np.logspace(-3, 3, 5)
    model, fresh = ppl.GaussianMixture(2, random_state=0).fit(X[:n]), X[n:]
    first, last = np.arange(5) < 2, np.arange(5) > 2
    for rows in (fresh, hide(fresh, 0.3, rng), np.where(first, fresh, np.nan), np.where(last, fresh, np.nan)):
        assert 0.03 < (model.anomaly_pvalues(rows) < 0.05).mean() < 0.07


def test_extreme_rows_stay_in_order_and_an_empty_row_is_ordinary():
    model = ppl.Gaussian.from_params([0, 0], 1, random_state=0)
    p = model.anomaly_pvalues([[np.nan, np.nan], [1.96, np.nan], [8, 8], [80, 80]])
    assert p[0] == 1
    assert p[1] == pytest.approx(0.05, abs=0.02)
    assert 0 < p[3] < p[2] < 0.001


def test_a_discrete_p_value_is_the_mass_of_what_is_as_rare():
    model = ppl.Categorical.from_params([0.7, 0.25, 0.05], random_state=0)
    np.testing.assert_allclose(model.anomaly_pvalues([0, 1, 2]), [1, 0.3, 0.05], atol=0.025)


def test_ordinary_numbers_do_not_excuse_a_row_in_which_they_do_not_go_together():
    """The last column copies the first, but in the muddled rows it comes from another row."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 10))
    X[:, -1] = X[:, 0] + 0.2 * X[:, -1]
    model, fresh = ppl.Warped(ppl.Gaussian(), random_state=0).fit(X[:1000]), X[1000:]
    muddled = np.c_[fresh[:, :-1], np.roll(fresh[:, -1], 1)]
    by_density = (model.score_samples(muddled) < np.quantile(model.score_samples(fresh), 0.05)).mean()
    assert (model.anomaly_pvalues(muddled) < 0.05).mean() > by_density - 0.08
