"""The posterior of a Gaussian mixture beside NumPyro's and Pyro's NUTS, and simulation-based calibration.

    python benchmarks/posteriors.py [speed] [calibration]

All three sample the same posterior, in float64, from the fitted mode. The time is the whole call: ours includes the
fit and all seven ArviZ groups, and NumPyro's its compilation. Effective draws are those of the worst weight or mean.
"""

import sys
import time
from pathlib import Path

import arviz
import numpy as np
import numpyro
import pyro
import torch
from mixtures import blobs
from timing import header, prepare, row

import ppl_models as ppl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from calibration import uniformity

numpyro.set_host_device_count(2)
numpyro.enable_x64()


def effective(weights, means):
    draws = np.concatenate([weights, means.reshape(*means.shape[:2], -1)], -1)
    series = np.moveaxis(draws, -1, 0)
    return min(map(arviz.ess, series)), max(map(arviz.rhat, series))


def ours(X, k):
    posterior = ppl.GaussianMixture(k, random_state=0, progress=False).fit(X).posterior(X).posterior
    return posterior["weights"].values, posterior["means"].values


def by_numpyro(X, fit, chain_method):
    import jax
    import jax.numpy as jnp
    import numpyro.distributions as dist
    from numpyro.infer import MCMC, NUTS, init_to_value

    prior = {name: jnp.asarray(value.numpy()) for name, value in fit.family_.prior.items()}

    def model():
        weights = numpyro.sample("weights", dist.Dirichlet(prior["weight_concentration"]))
        with numpyro.plate("components", fit.n_components):
            wishart = dist.WishartCholesky(prior["degrees_of_freedom"], rate_matrix=jnp.diag(prior["covariance"]))
            roots = numpyro.sample("roots", wishart)
            precision = prior["mean_precision"] * roots @ roots.mT
            means = numpyro.sample("means", dist.MultivariateNormal(prior["mean"], precision_matrix=precision))
        volume = jnp.log(weights) + jnp.log(jnp.diagonal(roots, axis1=1, axis2=2)).sum(1)
        distance = jnp.square((X - means[:, None]) @ roots).sum(-1)
        numpyro.factor("x", jax.nn.logsumexp(volume[:, None] - distance / 2, 0).sum())

    mode = {"weights": fit.weights_, "means": fit.means_, "roots": fit.params_["roots"].numpy()}
    start = init_to_value(values=jax.tree.map(jnp.asarray, mode))
    chains = 2 if chain_method == "parallel" else 4
    options = {"num_chains": chains, "chain_method": chain_method, "progress_bar": False}
    mcmc = MCMC(NUTS(model, init_strategy=start), num_warmup=500, num_samples=4000 // chains, **options)
    mcmc.run(jax.random.PRNGKey(0))
    draws = mcmc.get_samples(group_by_chain=True)
    return np.asarray(draws["weights"]), np.asarray(draws["means"])


def by_pyro(X, fit):
    """One long chain, which spares Pyro three warm-ups, with the components summed out by hand."""
    import pyro.distributions as dist
    from pyro.infer import MCMC, NUTS
    from pyro.infer.autoguide import init_to_value

    def model():
        weights = pyro.sample("weights", dist.Dirichlet(fit.family_.prior["weight_concentration"]))
        params = fit.family_.component.sample_parameters()
        volume = weights.log() + params["roots"].diagonal(dim1=1, dim2=2).log().sum(1)
        distance = ((x - params["means"][:, None]) @ params["roots"]).square().sum(-1)
        pyro.factor("x", (volume[:, None] - distance / 2).logsumexp(0).sum())

    x, start = torch.from_numpy(X), init_to_value(values=fit.family_.sites(fit.params_))
    mcmc = MCMC(NUTS(model, init_strategy=start), 4000, 500, disable_progbar=True)
    mcmc.run()
    draws = mcmc.get_samples()
    return draws["weights"].unflatten(0, (4, -1)).numpy(), draws["means"].unflatten(0, (4, -1)).numpy()


def rate(function, *arguments):
    start = time.perf_counter()
    draws = function(*arguments)
    seconds = time.perf_counter() - start
    ess, rhat = effective(*draws)
    return ess / seconds, seconds, rhat


def speed():
    header("Data", "Ours, s", "R-hat", "Effective draws a second", "NumPyro's", "Ratio", "Pyro's", "Ratio")
    faithful = ppl.datasets.load_faithful().to_numpy().copy()
    ours(faithful, 2)  # load the kernels and ArviZ
    for name, X, k in [("Old Faithful, 2 components", faithful, 2), ("2,000 x 4, 3 components", blobs(2000, 4, 3), 3)]:
        fit = ppl.GaussianMixture(k, random_state=0).fit(X)
        own, seconds, rhat = rate(ours, X, k)
        numpyros = max(rate(by_numpyro, X, fit, method)[0] for method in ("parallel", "vectorized"))
        pyros = rate(by_pyro, X, fit)[0]
        peers = [f"{value:,.0f}" for peer in (numpyros, pyros) for value in (peer, own / peer)]
        row(name, f"{seconds:.2f}", f"{rhat:.3f}", f"{own:,.0f}", *peers)
    print()


def calibration():
    found = {"gibbs, 1,000 data sets": uniformity("gibbs", 1000, 100), "nuts, 60 data sets": uniformity("nuts", 60, 50)}
    header("p-value of uniform ranks", *next(iter(found.values())))
    for name, pvalues in found.items():
        row(name, *(f"{p:.2f}" for p in pvalues.values()))


if __name__ == "__main__":
    prepare()
    for table in sys.argv[1:] or ["speed", "calibration"]:
        {"speed": speed, "calibration": calibration}[table]()
