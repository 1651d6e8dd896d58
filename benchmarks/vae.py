"""The VAE beside a stock Pyro loop, and beside published scores.

    python benchmarks/vae.py FOLDER [speed] [tables] [mnist]

FOLDER holds the binary data sets as ``NAME.npz``.
"""

import sys
import time

import pyro
import pyro.distributions as dist
import torch
from pyro.infer import SVI, Trace_ELBO
from timing import header, prepare, row
from torch import nn

import ppl_models as ppl
from data import splits

PUBLISHED = {"nltcs": -5.99, "plants": -12.34, "baudio": -38.67, "jester": -51.54, "dna": -94.56, "bbc": -240.94}
MNIST = {"n_latent": 40, "hidden": (512, 512), "n_prior_components": 300, "n_samples": 4, "dropout": 0.1}
MNIST |= {"prior": {"weight_decay": 0.05}, "max_iter": 90, "tol": 0}


def stock_pyro(train, valid, hidden, n_latent, epochs, device):
    """The seconds that it trains for, and its best validation ELBO."""
    width = train.shape[1]
    encoder = nn.Sequential(nn.Linear(width, hidden), nn.SiLU(), nn.Linear(hidden, 2 * n_latent)).to(device)
    decoder = nn.Sequential(nn.Linear(n_latent, hidden), nn.SiLU(), nn.Linear(hidden, width)).to(device)

    def model(x):
        pyro.module("decoder", decoder)
        with pyro.plate("rows", len(x)):
            z = pyro.sample("z", dist.Normal(x.new_zeros(n_latent), 1.0).to_event(1))
            pyro.sample("x", dist.Bernoulli(logits=decoder(z)).to_event(1), obs=x)

    def guide(x):
        pyro.module("encoder", encoder)
        with pyro.plate("rows", len(x)):
            mean, log_variance = encoder(x).chunk(2, 1)
            pyro.sample("z", dist.Normal(mean, (log_variance / 2).exp()).to_event(1))

    pyro.clear_param_store()
    svi, seconds, best = SVI(model, guide, pyro.optim.Adam({"lr": 1e-3}), Trace_ELBO()), 0.0, -float("inf")
    train, valid = (torch.tensor(part, device=device).float() for part in (train, valid))
    with pyro.validation_enabled(False):
        for _ in range(epochs):
            start = time.perf_counter()
            for rows in torch.randperm(len(train), device=device).split(100):
                svi.step(train[rows])
            seconds += time.perf_counter() - start
            best = max(best, -svi.evaluate_loss(valid) / len(valid))
    return seconds, best


def speed(folder, device="cpu"):
    """We get the fewest epochs that reach Pyro's ELBO. Only our time includes reading the data and validating."""
    header("Data", "Network", "Pyro, s", "Its ELBO", "Precision", "Our epochs", "Ours, s", "Our ELBO", "Ratio")
    for name, hidden, n_latent, epochs in [("binarized_mnist", 400, 50, 10), ("plants", 128, 16, 15)]:
        train, valid, _ = splits(folder, name)
        theirs, reached = stock_pyro(train, valid[:2000], hidden, n_latent, epochs, device)
        for precision in ("float32", "bfloat16")[: 1 + (hidden > 128)]:
            options = {"hidden": hidden, "objective": "elbo", "batch_size": 100, "precision": precision, "tol": 0}
            for own in range(6, 2 * epochs, 2):
                model = ppl.VAE(n_latent, max_iter=own, device=device, progress=False, **options)
                start = time.perf_counter()
                model.fit(train, X_val=valid[:2000])
                seconds, elbo = time.perf_counter() - start, model.elbo(valid[:2000], 8)["elbo"].mean()
                if elbo >= reached:
                    break
            cells = f"{theirs:.1f}", f"{reached:.2f}", precision, own, f"{seconds:.1f}", f"{elbo:.2f}"
            row(name, f"{train.shape[1]}-{hidden}-{n_latent}", *cells, f"{theirs / seconds:.1f}")


def tables(folder):
    header("Data", "Test log-likelihood", "Published VAE", "Fit, s")
    for name, published in PUBLISHED.items():
        (train, valid, test), start = splits(folder, name), time.perf_counter()
        model = ppl.VAE(random_state=0, progress=False).fit(train, X_val=valid)
        seconds = time.perf_counter() - start
        row(name, f"{model.score(test):.3f}", published, f"{seconds:.0f}")


def mnist(folder):
    (train, valid, test), start = splits(folder, "binarized_mnist"), time.perf_counter()
    model = ppl.VAE(random_state=0, progress=False, **MNIST).fit(train, X_val=valid[:2000])
    print(
        f"{model.n_iter_} epochs in {time.perf_counter() - start:.0f} s, {model.active_units_} active units", flush=True
    )
    print(f"{-model.importance_weighted_bound(test, 5000).mean():.2f} nats; {time.perf_counter() - start:.0f} s in all")


if __name__ == "__main__":
    prepare()
    ppl.VAE(max_iter=1, tol=0).fit(torch.eye(4))  # loads the kernels
    for part in sys.argv[2:] or ["speed", "tables", "mnist"]:
        globals()[part](sys.argv[1])
        print()
