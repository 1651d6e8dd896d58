"""Each compiled kernel against its plain twin and an independent route, at sizes that straddle the lanes."""

import itertools

import numpy as np
import pytest
import torch
from scipy import special, stats
from torch.distributions import biject_to
from torch.testing import assert_close

from ppl_models.distributions import supports
from ppl_models.distributions.priors import Dirichlets, Wishart
from ppl_models.kernels import categorical, diagonal, gaussian, mixing, table
from ppl_models.kernels.chunks import chunks
from ppl_models.kernels.rows import Rows

SHAPES = [(1, 1, 1), (31, 2, 3), (33, 7, 2), (130, 9, 9), (70, 35, 2), (300, 3, 35), (2100, 2, 2)]
shapes = pytest.mark.parametrize(("n", "d", "k"), SHAPES)
gap_shares = pytest.mark.parametrize("gaps", [0, 0.1, 0.7])


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def hide(x, share):
    return x.masked_fill(torch.rand(x.shape) < share, torch.nan)


def sparse_weights(*shape):
    return randn(*shape).clamp(min=0)


def covariances(*shape, d):
    factor = randn(*shape, d, d + 2)
    return factor @ factor.mT


@shapes
@gap_shares
@pytest.mark.parametrize("tied", [False, True])
def test_gaussian(n, d, k, gaps, tied):
    x, means, spread = hide(randn(n, d), gaps), randn(2, k, d), covariances(2, 1 if tied else k, d=d)
    roots, weights = gaussian.precision_roots(spread), sparse_weights(2, k, n)
    assert_close(roots, torch.linalg.cholesky(spread.inverse()))
    assert_close(roots, gaussian.plain_precision_roots(spread))
    densities = gaussian.log_density(x, means, roots)
    assert_close(densities, gaussian.plain_log_density(x, means, roots))
    assert_close(gaussian.moments(x, weights, means, roots), gaussian.plain_moments(x, weights, means, roots))
    for noise in (None, randn(n, d)):
        args = x, weights[0], means[0], roots[0], noise
        assert_close(gaussian.fill(*args), gaussian.plain_fill(*args))
    args = randn(n, d), torch.randint(k, (n,)), means[0], randn(k, d, d).tril()
    assert_close(gaussian.colour(*args), gaussian.plain_colour(*args))
    if (seen := ~x[-1].isnan()).any():
        marginal = stats.multivariate_normal(means[1, -1, seen], spread[1, -1][seen][:, seen])
        assert densities[1, -1, -1] == pytest.approx(marginal.logpdf(x[-1, seen]))


def test_gaussian_moments_of_a_gap_are_the_textbook_conditional():
    spread, mean, x = covariances(d=4), randn(4), randn(1, 4)
    x[0, :2] = torch.nan
    slope = spread[:2, 2:] @ spread[2:, 2:].inverse()
    deviation = torch.cat([slope @ (x[0] - mean)[2:], (x[0] - mean)[2:]])
    second = deviation.outer(deviation) + torch.block_diag(spread[:2, :2] - slope @ spread[2:, :2], torch.zeros(2, 2))
    found = gaussian.moments(x, torch.ones(1, 1).double(), mean[None], gaussian.precision_roots(spread[None]))
    assert_close((found.first[0], found.second[0]), (deviation, second))


def test_a_singular_covariance_spoils_only_its_own_root():
    spread = torch.stack([covariances(d=3), -torch.eye(3).double(), covariances(d=3)])
    for route in (gaussian.precision_roots, gaussian.plain_precision_roots):
        assert route(spread).isfinite().flatten(1).all(1).tolist() == [True, False, True]


def test_the_floor_gives_the_most_likely_covariance_above_it():
    scatter, floor = covariances(1, d=3), torch.tensor([3.0, 0.0, 1.0]).double()
    roots = gaussian.raise_to_floor(gaussian.precision_roots(scatter), floor)

    def likelihood(precisions):
        return precisions.logdet() - (precisions * scatter).sum((-1, -2))

    support = supports.PrecisionMatrices(torch.ones(3).double(), floor)
    best = roots @ roots.mT
    assert support.check(best).all()
    assert not support.check(scatter.inverse()).any()
    rivals = support.constrain(support.release(best) + 0.1 * randn(2000, 6))
    assert likelihood(rivals).max() < likelihood(best) + 1e-5


@shapes
@gap_shares
def test_diagonal(n, d, k, gaps):
    x, means, logs, weights = hide(randn(n, d), gaps), randn(2, k, d), randn(2, k, d), sparse_weights(2, k, n)
    expected = np.nansum(stats.norm.logpdf(x, means[..., None, :], (logs / 2).exp()[..., None, :]), -1)
    for route in (diagonal.log_density, diagonal.plain_log_density):
        np.testing.assert_allclose(route(x, means, logs), expected)
    assert_close(diagonal.moments(x, weights, means), diagonal.plain_moments(x, weights, means))


@shapes
@gap_shares
def test_categorical(n, d, k, gaps):
    sizes = torch.randint(1, 6, (d,))
    layout, x = categorical.Layout(sizes.tolist()), hide((torch.rand(n, d) * sizes).floor().double(), gaps)
    probs, weights = layout.normalise(randn(2, k, int(sizes.sum())).exp()), sparse_weights(2, k, n)
    assert_close(layout.sums(probs), torch.ones(2, k, d).double())
    assert_close(categorical.log_density(x, layout, probs.log()), probs.log() @ layout.one_hot(x).T)
    assert_close(categorical.plain_log_density(x, layout, probs.log()), probs.log() @ layout.one_hot(x).T)
    assert_close(categorical.counts(x, layout, weights), categorical.plain_counts(x, layout, weights))
    args = probs[0], layout, torch.randint(k, (n,)), torch.rand(n, d).double()
    assert_close(categorical.draw(*args), categorical.plain_draw(*args))
    args = x, layout, probs[0], weights[0] + 0.1
    assert_close(categorical.fill(*args), categorical.plain_fill(*args))


@shapes
def test_bayes_rule(n, d, k):
    densities, log_weights, weights = 30 * randn(2, k, n) - 1e4, randn(2, k), torch.rand(n).double() + 0.1
    densities[0, 0, 0] = -torch.inf
    expected = mixing.plain_bayes_rule(densities, log_weights, weights)
    np.testing.assert_allclose(expected.scores, special.logsumexp((densities + log_weights[..., None]).numpy(), 1))
    assert_close(mixing.bayes_rule(densities.clone(), log_weights, weights), expected, atol=1e-11, rtol=1e-11)


def test_table_marginals_in_several_blocks(monkeypatch):
    monkeypatch.setattr(table, "_MOST_PAIRS", 10)
    probs = torch.rand(2, 3, 4).double()
    rows = list(itertools.product([0, 1, None], [0, 1, 2, None], [3, None]))
    expected = [probs[tuple(slice(None) if cell is None else cell for cell in row)].sum() for row in rows]
    found = table.marginal(torch.tensor(np.array(rows, float)), (2, 3, 4), probs.flatten())
    assert_close(found, torch.stack(expected))


@pytest.mark.parametrize(
    ("support", "size", "keep"),
    [
        (supports.Located(randn(3), randn(3).exp()), 3, ...),
        (supports.Simplices(categorical.Layout([3, 1, 2])), 3, [1, 2, 5]),
        (supports.Precisions(randn(3).exp(), torch.tensor([0.0, 0.5, 2]).double()), 3, ...),
        (supports.PrecisionMatrices(randn(3).exp(), torch.tensor([0.0, 0.5, 2]).double()), 6, [0, 3, 4, 6, 7, 8]),
    ],
    ids=["located", "simplices", "precisions", "matrices"],
)
def test_supports_are_bijections_with_the_right_jacobian(support, size, keep):
    transform, free = biject_to(support), randn(size)
    value = transform(free)
    assert support.check(value)
    assert_close(transform.inv(value), free)
    jacobian = torch.autograd.functional.jacobian(lambda v: transform(v).flatten()[keep], free)
    assert_close(transform.log_abs_det_jacobian(free, value), jacobian.slogdet().logabsdet)


def test_priors_equal_scipys():
    scatter = covariances(d=3)
    wishart, reference = (
        Wishart(torch.tensor(5.5).double(), torch.linalg.cholesky(scatter)),
        stats.wishart(5.5, scatter.inverse()),
    )
    draws = wishart.sample((20_000,))
    assert wishart.log_prob(draws[0]) == pytest.approx(reference.logpdf(draws[0]))
    assert (np.abs(draws.mean(0).numpy() - reference.mean()) < 4.5 * np.sqrt(reference.var() / 20_000)).all()
    concentration = torch.tensor([1.0, 2, 3, 4, 5]).double()
    dice = Dirichlets(concentration, categorical.Layout([2, 3]))
    draws = dice.sample((20_000,))
    parts = stats.dirichlet([1, 2]).logpdf(draws[0, :2]) + stats.dirichlet([3, 4, 5]).logpdf(draws[0, 2:])
    assert dice.log_prob(draws[0]) == pytest.approx(parts)
    assert_close(draws.mean(0), concentration / torch.tensor([3, 3, 12, 12, 12]), atol=0.01, rtol=0)


def test_merging_keeps_each_distinct_row_and_its_weight():
    x, weights = hide(torch.randint(3, (5000, 4)).double(), 0.2), torch.rand(5000).double()
    merged = Rows(x, weights).merged()
    kinds, kind = x.nan_to_num(-1).unique(dim=0, return_inverse=True)
    expected = dict(zip(map(tuple, kinds.tolist()), torch.bincount(kind, weights).tolist()))
    assert dict(zip(map(tuple, merged.x.nan_to_num(-1).tolist()), merged.weights.tolist())) == pytest.approx(expected)


@pytest.mark.parametrize("n", [1, 257, 10**6 + 1])
def test_chunks_cover_the_rows_once(n):
    parts = chunks(n, 40, 1000)
    assert [part.start for part in parts] == [0] + [part.stop for part in parts[:-1]]
    assert parts[-1].stop == n
    assert max(part.stop - part.start for part in parts) * 40 <= 2**18 + 40
