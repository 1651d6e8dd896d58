"""The models inside scikit-learn, and beside it."""

import numpy as np
import pandas as pd
import pytest
from sklearn import mixture
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.utils.estimator_checks import check_estimator
from zoo import CASES, new

import ppl_models as ppl

EXEMPTIONS = {"check_fit1d": "a vector is one column: Bernoulli().fit([0, 1, 1]) must work"}
CATEGORICAL_EXEMPTIONS = {
    "check_sample_weight_equivalence_on_dense_data": "it ignores the categorical tag and passes 30 continuous columns",
}


class Thresholded(ppl.Bernoulli):
    """No tag makes the checks pass binary data."""

    def _table(self, X):
        table = super()._table(X)
        return super()._table(table.source.astype(float) > 0.5)


class FirstColumnAsTarget:
    """The checks call predict without a target."""

    def predict(self, X):
        return super().predict(X, target=0)

    def predict_proba(self, X):
        return super().predict_proba(X, target=0)


class TargetedTable(FirstColumnAsTarget, ppl.JointTable):
    pass


class TargetedNetwork(FirstColumnAsTarget, ppl.BayesianNetwork):
    pass


class NoTarget:
    """The checks' columns are all numeric, so none can be a target."""

    predict = predict_proba = property()


class NumericVAE(NoTarget, ppl.VAE):
    pass


class NumericRNADE(NoTarget, ppl.RNADE):
    pass


class Unlabelled:
    """The checks pass an arbitrary y, which a mixture would take as its components' labels."""

    def fit(self, X, y=None, sample_weight=None):
        return super().fit(X, sample_weight=sample_weight)


class UnlabelledGaussianMixture(Unlabelled, ppl.GaussianMixture):
    pass


class UnlabelledLatentClass(Unlabelled, ppl.LatentClass):
    pass


class UnlabelledMixture(Unlabelled, ppl.Mixture):
    pass


@pytest.mark.filterwarnings("ignore:y is ignored", "ignore:Components", "ignore:Heywood", "ignore:The code has")
@pytest.mark.parametrize(
    "model",
    [
        Thresholded(),
        ppl.Categorical(),
        TargetedTable(),
        TargetedNetwork(),
        NumericVAE(2, n_importance_samples=8, max_iter=1, tol=0),
        NumericRNADE(hidden=4, max_iter=1, tol=0),
        ppl.Gaussian(),
        ppl.GaussianMixture(),
        ppl.LatentClass(),
        ppl.Mixture(),
        ppl.PCA(1),
        ppl.PPCA(),
        ppl.FactorAnalysis(),
        ppl.FactorMixture(),
        UnlabelledGaussianMixture(2),
        UnlabelledLatentClass(2),
        UnlabelledMixture(2),
    ],
    ids=repr,
)
def test_check_estimator(model):
    results = check_estimator(model, on_fail=None, on_skip=None)
    failed = {one["check_name"]: repr(one["exception"]) for one in results if one["status"] == "failed"}
    exempt = EXEMPTIONS | (
        CATEGORICAL_EXEMPTIONS if isinstance(model, ppl.LatentClass | ppl.JointTable | ppl.BayesianNetwork) else {}
    )
    assert {check: error for check, error in failed.items() if check not in exempt} == {}
    assert len(results) > 40


@pytest.mark.parametrize("name", CASES)
def test_a_grid_search_over_a_pipeline(name):
    X = CASES[name].data()
    pipeline = make_pipeline(FunctionTransformer(), new(name))
    step = pipeline.steps[-1][0]
    option = {"prior": ["weak", None]} if "prior" in pipeline[-1].get_params() else {"random_state": [0, 1]}
    grid = {f"{step}__{key}": values for key, values in option.items()}
    search = GridSearchCV(pipeline, grid, cv=KFold(2), error_score="raise").fit(X)
    by_hand = np.mean([new(name).fit(X.iloc[a]).score(X.iloc[b]) for a, b in KFold(2).split(X)])
    assert search.cv_results_["mean_test_score"][0] == pytest.approx(by_hand)


def test_a_grid_search_finds_the_number_of_components():
    search = GridSearchCV(ppl.GaussianMixture(random_state=0), {"n_components": [1, 2]})
    assert search.fit(ppl.datasets.load_faithful()).best_params_ == {"n_components": 2}


def test_a_mixture_is_a_pipeline_step():
    iris = ppl.datasets.load_iris()
    X, y = iris.drop(columns="species"), iris["species"]
    pipeline = make_pipeline(StandardScaler(), ppl.GaussianMixture(3, random_state=0), LogisticRegression())
    assert pipeline.set_output(transform="pandas").fit(X, y).score(X, y) > 0.95
    assert isinstance(pipeline[:2].transform(X), pd.DataFrame)


@pytest.mark.parametrize("kind", ["full", "tied", "diag", "spherical"])
def test_maximum_likelihood_equals_scikit_learns(kind):
    X = ppl.datasets.load_faithful().to_numpy()
    ours = ppl.GaussianMixture(2, kind, prior=None, tol=1e-12, random_state=0).fit(X)
    theirs = mixture.GaussianMixture(2, covariance_type=kind, tol=1e-13, reg_covar=0, max_iter=999, random_state=0)
    order = theirs.fit(X).weights_.argsort()[::-1]
    np.testing.assert_allclose(ours.weights_, theirs.weights_[order], rtol=1e-5)
    np.testing.assert_allclose(ours.means_, theirs.means_[order], rtol=1e-5)
    np.testing.assert_allclose(ours.covariances_, theirs.covariances_[... if kind == "tied" else order], rtol=1e-4)
    assert (ours.aic(X), ours.bic(X)) == pytest.approx((theirs.aic(X), theirs.bic(X)))
    same = ppl.GaussianMixture.from_params(theirs.weights_, theirs.means_, theirs.covariances_, covariance_type=kind)
    np.testing.assert_allclose(same.score_samples(X), theirs.score_samples(X), atol=1e-11)
    np.testing.assert_allclose(same.predict_proba(X), theirs.predict_proba(X), atol=1e-11)
