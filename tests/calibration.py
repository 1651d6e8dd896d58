"""Simulation-based calibration (Talts et al. 2018), shared by the tests and the benchmarks."""

import numpy as np
from scipy import stats

import ppl_models as ppl

PRIOR = {"mean": 0, "mean_precision": 0.05, "degrees_of_freedom": 6, "covariance": 4, "min_sd": 0, "scale": 1}


def draw_mixture(rng, n_rows=40, gaps=0.15):
    """Two Gaussians from the prior, and rows from them. This route uses SciPy alone."""
    weights = rng.dirichlet([4, 4])
    covariances = stats.invwishart.rvs(6, 4 * np.eye(2), 2, rng)
    means = np.array([rng.multivariate_normal([0, 0], covariance / 0.05) for covariance in covariances])
    X = np.array([rng.multivariate_normal(means[k], covariances[k]) for k in rng.choice(2, n_rows, p=weights)])
    return (weights, means, covariances), np.where(rng.random(X.shape) < gaps, np.nan, X)


def summaries(weights, means, covariances):
    """Quantities that do not depend on how the components are numbered."""
    return {
        "larger weight": weights.max(-1),
        "overall mean": (weights * means[..., 0]).sum(-1),
        "distance": np.linalg.norm(means[..., 0, :] - means[..., 1, :], axis=-1),
        "log volume": np.linalg.slogdet(covariances)[1].sum(-1),
        "covariance": (weights * covariances[..., 0, 1]).sum(-1),
    }


def uniformity(method, repeats, draws, seed=0):
    """For each summary, the p-value of the hypothesis that the truth's rank among the draws is uniform."""
    rng, ranks = np.random.default_rng(seed), []
    for _ in range(repeats):
        truth, X = draw_mixture(rng)
        model = ppl.GaussianMixture(2, prior=PRIOR | {"weight_concentration": 4}, random_state=rng, progress=False)
        posterior = model.fit(X).posterior(X, method, chains=2, draws=draws).posterior
        drawn = summaries(*(posterior[name].values for name in ("weights", "means", "covariances")))
        below = np.array([(drawn[name] < value).sum() for name, value in summaries(*truth).items()])
        ranks.append((below + rng.random(len(below))) / (2 * draws + 1))
    return {name: stats.kstest(column, "uniform").pvalue for name, column in zip(drawn, np.transpose(ranks))}
