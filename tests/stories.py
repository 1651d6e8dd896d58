"""Models in the manner of Pyro's tutorials."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import nn

SCHOOL_EFFECTS = torch.tensor([28.0, 8, -3, 7, -1, 1, 18, 12])
SCHOOL_ERRORS = torch.tensor([15.0, 10, 16, 11, 9, 11, 10, 18])


def coin(data):
    fairness = pyro.sample("fairness", dist.Beta(10.0, 10.0))
    with pyro.plate("data", len(data)):
        pyro.sample("obs", dist.Bernoulli(fairness), obs=data)


def coin_guide(data):
    alpha = pyro.param("alpha_q", torch.tensor(15.0), constraint=constraints.positive)
    beta = pyro.param("beta_q", torch.tensor(15.0), constraint=constraints.positive)
    pyro.sample("fairness", dist.Beta(alpha, beta))


def regression(x, y=None):
    weights = pyro.sample("weights", dist.Normal(torch.zeros(x.shape[1]), 10.0).to_event(1))
    bias = pyro.sample("bias", dist.Normal(0.0, 10.0))
    sigma = pyro.sample("sigma", dist.HalfNormal(5.0))
    with pyro.plate("data", x.shape[0]):
        return pyro.sample("obs", dist.Normal(x @ weights + bias, sigma), obs=y)


def eight_schools(sigma, y=None):
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("schools", 8):
        eta = pyro.sample("eta", dist.Normal(0.0, 1.0))
        theta = pyro.deterministic("theta", mu + tau * eta, event_dim=0)
        return pyro.sample("obs", dist.Normal(theta, sigma), obs=y)


def mixture(data):
    weights = pyro.sample("weights", dist.Dirichlet(torch.ones(2)))
    with pyro.plate("components", 2):
        locs = pyro.sample("locs", dist.Normal(torch.zeros(2), 10.0).to_event(1))
        scales = pyro.sample("scales", dist.LogNormal(torch.zeros(2), 2.0).to_event(1))
    with pyro.plate("data", len(data)):
        assignment = pyro.sample("assignment", dist.Categorical(weights), infer={"enumerate": "parallel"})
        pyro.sample("obs", dist.Normal(locs[assignment], scales[assignment]).to_event(1), obs=data)


class VAE(nn.Module):
    """With ``hidden=0`` the decoder is linear, so the marginal likelihood is a Gaussian."""

    def __init__(self, width=4, latent=2, hidden=0):
        super().__init__()
        layers = (
            [nn.Linear(latent, hidden), nn.Softplus(), nn.Linear(hidden, width)]
            if hidden
            else [nn.Linear(latent, width)]
        )
        self.decoder, self.latent = nn.Sequential(*layers), latent
        self.encoder = nn.Sequential(nn.Linear(width, hidden or 16), nn.Softplus(), nn.Linear(hidden or 16, 2 * latent))

    def model(self, x):
        pyro.module("decoder", self.decoder)
        noise = pyro.param("noise", torch.tensor(1.0), constraint=constraints.positive)
        with pyro.plate("data", x.shape[0]):
            z = pyro.sample("latent", dist.Normal(x.new_zeros(x.shape[0], self.latent), 1.0).to_event(1))
            pyro.sample("obs", dist.Normal(self.decoder(z), noise).to_event(1), obs=x.reshape(len(x), -1))

    def guide(self, x):
        pyro.module("encoder", self.encoder)
        with pyro.plate("data", x.shape[0]):
            loc, log_scale = self.encoder(x.reshape(len(x), -1)).chunk(2, -1)
            pyro.sample("latent", dist.Normal(loc, log_scale.exp()).to_event(1))
