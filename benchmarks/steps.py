"""The cost of one SVI step in ``PyroModel``, beside a hand-written loop over Pyro's ``SVI.step``.

    python benchmarks/steps.py

Both take the same model, guide and batch. Pyro's loop runs with validation off. Ours is the difference between a long
fit and a short one; the set-up, which includes the checks for mistakes, is given apart.
"""

import sys
from pathlib import Path

import pyro
import torch
from pyro.infer import SVI, Trace_ELBO, TraceEnum_ELBO
from pyro.infer.autoguide import AutoNormal
from timing import best_time, header, ms, prepare, row

import ppl_models as ppl

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import stories

STEPS = 400


def compare(name, model, guide, data, elbo):
    def by_hand():
        pyro.clear_param_store()
        own = AutoNormal(pyro.poutine.block(model, hide=["assignment"])) if guide is AutoNormal else guide
        svi = SVI(model, own, pyro.optim.Adam({"lr": 0.003}), elbo)
        with pyro.validation_enabled(False):
            for _ in range(STEPS):
                svi.step(*data)

    def fit(steps):
        options = {"max_iter": steps, "tol": 0, "n_init": 1, "batch_size": len(data[0]), "progress": False}
        return best_time(lambda: ppl.PyroModel(model, guide, **options).fit(*data), 3)[0]

    setup = fit(1)
    ours, theirs = (fit(STEPS + 1) - setup) / STEPS, best_time(by_hand, 3)[0] / STEPS
    row(name, ms(ours), ms(theirs), f"{theirs / ours:.2f}", ms(setup))


if __name__ == "__main__":
    prepare()
    torch.manual_seed(0)
    x, vae, plain = torch.randn(256, 2), stories.VAE(784, 50, 400), Trace_ELBO()
    header("Model", "Our step, ms", "Pyro's step", "Ratio", "Our set-up, ms")
    compare("coin", stories.coin, stories.coin_guide, [(x[:, 0] > 0).float()], plain)
    compare("regression", stories.regression, AutoNormal, [x, x.sum(1) + torch.randn(256)], plain)
    compare("eight schools", stories.eight_schools, AutoNormal, [stories.SCHOOL_ERRORS, stories.SCHOOL_EFFECTS], plain)
    compare("enumerated mixture", stories.mixture, AutoNormal, [x], TraceEnum_ELBO(max_plate_nesting=1))
    compare("VAE, 784-400-50", vae.model, vae.guide, [torch.rand(256, 784)], plain)
