"""The rows of ``matrix.py``: each family, its data, and what stands beside each of its verbs."""

import copy
import tempfile
from functools import cache, cached_property, partial

import numpy as np
import pandas as pd
import pyagrum as gum
import pyro
import pyro.distributions as dist
import torch
from hmmlearn import hmm
from ppca_rs import Dataset, PPCAModel
from pyro.infer import MCMC, NUTS, SVI, Predictive, Trace_ELBO, TraceEnum_ELBO
from sklearn import decomposition, mixture, neural_network
from sklearn.base import clone
from sklearn.experimental import enable_iterative_imputer  # noqa: F401
from sklearn.impute import IterativeImputer
from statsmodels.tsa.ar_model import AutoReg
from statsmodels.tsa.statespace.sarimax import SARIMAX
from stepmix.stepmix import StepMix
from studenttmixture import EMStudentMixture

import ppl_models as ppl

PASSES = {"n_init": 1, "max_iter": 12, "tol": 0, "random_state": 0, "progress": False}
EPOCHS = {"max_iter": 2, "tol": 0, "batch_size": 100, "random_state": 0, "progress": False}
SCRATCH = tempfile.TemporaryDirectory()


@cache
def table(kind, n, gaps):
    """Five hidden groups, which last for a while. With gaps, a row seldom has the pattern of another."""
    rng, width = np.random.default_rng(7), {"numbers": 21, "answers": 17, "bits": 36, "series": 1, "symbols": 1}[kind]
    centres, mixing = rng.normal(size=(5, width)), np.eye(width) + rng.normal(size=(width, width)) / width**0.5 / 2
    X = centres[(rng.random(n) < 0.1).cumsum() % 5] + rng.normal(size=(n, width)) @ mixing
    X = {"answers": np.digitize(X, [-0.6, 0.6]), "symbols": np.digitize(X, [-1, 0, 1]), "bits": X > 0.5}.get(kind, X)
    hidden = rng.random(X.shape) < 0.15 * gaps
    hidden[0] = gaps and np.arange(width) % 4 == 1
    return np.where(hidden, np.nan, X)


class Entrant:
    """A method for each verb gives the name of what stands beside it and a call, or None to leave the cell out.

    A name that starts with ``*`` is a baseline rather than a peer. Here they are those that any table has.
    """

    kind, small, large, large_with_gaps = "numbers", 700, 90_000, 30_000
    draws = 50  # of a posterior
    has_command = False
    has_gibbs = True  # NUTS takes so long that it gets only the complete table

    def __init__(self, new):
        self.new, self.name = new, type(new()).__name__
        self.training = table(self.kind, 3000, False)

    def rows(self, n, gaps):
        return table(self.kind, n, gaps)

    @cached_property
    def model(self):
        return self.new().fit(self.training)

    @cached_property
    def imputer(self):
        return IterativeImputer(max_iter=3, random_state=0).fit(table(self.kind, 700, True))

    def filled(self, X, gaps):
        return self.imputer.transform(np.asarray(X)) if gaps else X

    def given(self, model):
        return {model.schema_.columns[0].name: 1.0}

    def elbo(self):
        return TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)

    def fit(self, X, gaps):
        """As many steps of SVI as we make passes. Here and in scores, Pyro is timed on at most 6,000 rows."""
        model, scale, X = copy.deepcopy(self.model), max(1, len(X) / 6000), X[:6000]

        def run():
            pyro.clear_param_store()
            x, svi = model.to_tensor(X), SVI(model.model_, model.guide_, pyro.optim.Adam({}), self.elbo())
            for batch in self.batches(x):
                svi.step(batch)

        return "*Pyro", run, scale

    def batches(self, x):
        return [x] * PASSES["max_iter"]

    def score_samples(self, X, gaps):
        model, scale = self.model, max(1, len(X) / 6000)
        return "*Pyro", lambda: self.elbo().loss(model.model_, model.guide_, model.to_tensor(X[:6000])), scale

    def sample(self, n):
        return "*Pyro", partial(Predictive(self.model.model_, guide=self.model.guide_, num_samples=1), n=n)

    def sample_given(self, n):
        imputer, rows = copy.copy(self.imputer), np.full((min(n, 6000), self.training.shape[1]), np.nan)
        imputer.sample_posterior, rows[:, 0] = True, 1.0
        return "*IterativeImputer", partial(imputer.transform, rows), n / len(rows)

    def impute(self, X):
        return "IterativeImputer", partial(self.filled, X, True)

    def transform(self, X, gaps):
        return self.score_samples(X, gaps)

    def posterior(self, X):
        """Stock NUTS with trees of at most seven steps. Four draws stand for two chains, each with 200 to warm up."""
        model = self.model

        def run():
            sampler = NUTS(model.model_, max_tree_depth=3, max_plate_nesting=1)
            MCMC(sampler, 4, warmup_steps=0, disable_progbar=True).run(model.to_tensor(X))

        return "*Pyro", run, 2 * (200 + self.draws) / 4


class WithPeer(Entrant):
    """The peer follows scikit-learn. Unless it ``takes_gaps``, they are filled for it first."""

    library, takes_gaps, scorer, coder = "scikit-learn", False, "score_samples", "predict_proba"

    def __init__(self, new, peer):
        super().__init__(new)
        self.new_peer, self.peer = peer, cache(lambda gaps: peer(gaps).fit(self.training))

    def beside(self, call, X, gaps):
        fills = gaps and not self.takes_gaps
        return self.library + " after IterativeImputer" * fills, lambda: call(self.filled(X, fills))

    def fit(self, X, gaps):
        """Filling includes fitting the imputer, though to only 700 of the rows."""
        name, fit = self.beside(lambda rows: self.new_peer(gaps).fit(rows), X, gaps)
        learn = partial(clone(self.imputer).fit, np.asarray(X)[:700]) if gaps and not self.takes_gaps else tuple
        return name, lambda: (learn(), fit())

    def score_samples(self, X, gaps):
        return self.beside(getattr(self.peer(gaps), self.scorer), X, gaps)

    def transform(self, X, gaps):
        return self.beside(getattr(self.peer(gaps), self.coder), X, gaps)

    def sample(self, n):
        return self.library, partial(self.peer(False).sample, n)


class Gaussians(WithPeer):
    has_command = True


class Robust(WithPeer):
    library = "studenttmixture"


class Classes(WithPeer):
    kind, library, takes_gaps, scorer = "answers", "StepMix", True, "score"


class Linear(WithPeer):
    coder = "transform"

    def sample(self, n):
        peer, rng = self.peer(False), np.random.default_rng(0)
        return "*NumPy", partial(rng.multivariate_normal, peer.mean_, peer.get_covariance(), n, method="cholesky")


class Isotropic(Linear):
    def fit(self, X, gaps):
        def run():
            data = Dataset(np.asarray(X))
            model = PPCAModel.init(4, data)
            for _ in range(self.passes):
                model = model.iterate(data)

        self.passes = self.new().fit(X[:700]).n_iter_ if gaps else 0
        return ("ppca-rs", run) if gaps else super().fit(X, gaps)


class Trained(Entrant):
    kind, large, large_with_gaps, posterior = "bits", 12_000, 2000, None

    def elbo(self):
        return Trace_ELBO()

    def batches(self, x):
        return x.split(EPOCHS["batch_size"]) * EPOCHS["max_iter"]


class Sampled(Trained):
    def score_samples(self, X, gaps):
        """One pass of the ELBO stands for each importance sample."""
        name, call, scale = super().score_samples(X, gaps)
        return name, call, scale * self.model.n_importance_samples


class TrainedOnNumbers(Trained):
    kind = "numbers"


class Machine(WithPeer):
    """scikit-learn has no likelihood and no sampler, so it stands beside ``fit`` and ``transform`` alone."""

    kind, large, large_with_gaps, posterior, coder = "bits", 12_000, 2000, None, "transform"
    score_samples, sample = Entrant.score_samples, Entrant.sample


class Composite(Entrant):
    large, large_with_gaps, posterior = 20_000, 5000, None

    def elbo(self):
        return TraceEnum_ELBO(max_plate_nesting=1, strict_enumeration_warning=False)


class Network(Entrant):
    """pyAgrum answers one row at a time, so it is timed on at most 100."""

    kind, transform = "answers", None

    @cached_property
    def peer(self):
        self.model.write(path := f"{SCRATCH.name}/network.bif")
        return gum.loadBN(path)

    def each_row(self, X, ask):
        engine, rows = gum.LazyPropagation(self.peer), np.asarray(X)[:100]
        cases = [{j: int(cell) for j, cell in enumerate(row) if cell == cell} for row in rows.tolist()]

        def run():
            for case in cases:
                engine.setEvidence(case)
                ask(engine, case)

        engine.setNumberOfThreads(1)
        return "pyAgrum", run, len(X) / len(rows)

    def fit(self, X, gaps):
        rows = pd.DataFrame(
            np.asarray(X)[: 700 if gaps else None], columns=[self.peer.variable(j).name() for j in range(17)]
        )
        rows.astype("Int64").to_csv(path := f"{SCRATCH.name}/rows.csv", index=False, na_rep="?")

        def run():
            learner = gum.BNLearner(path, self.peer, ["?"])
            learner.useSmoothingPrior(1)
            if gaps:
                learner.useEMWithDiffCriterion(1e-12)
                learner.EMsetMaxIter(1)
            learner.learnParameters(self.peer.dag())

        return "pyAgrum", run, len(X) / len(rows) * (self.new().fit(X).n_iter_ / 2 if gaps else 1)

    def score_samples(self, X, gaps):
        return self.each_row(X, lambda engine, _: engine.evidenceProbability())

    def impute(self, X):
        return self.each_row(X, lambda engine, case: [engine.posterior(j).argmax() for j in range(17) if j not in case])

    def sample(self, n):
        return "pyAgrum", lambda: gum.BNDatabaseGenerator(self.peer).drawSamples(n)

    def sample_given(self, n):
        return "pyAgrum", lambda: gum.BNDatabaseGenerator(self.peer).drawSamples(n, {self.peer.variable(0).name(): 1})


class Undirected(Entrant):
    has_gibbs = False
    kind, transform, large, large_with_gaps = "answers", None, 30_000, 5000


class Series(Entrant):
    """A row of the matrix is a step of one sequence."""

    kind, large, large_with_gaps, sample_given = "series", 400_000, 400_000, None

    def elbo(self):
        return Trace_ELBO()

    def sample(self, n):
        return "*Pyro", partial(Predictive(self.model.model_, guide=self.model.guide_, num_samples=1), n=1, length=n)

    def impute(self, X):
        return self.score_samples(X, True)


class Symbols(Series):
    kind = "symbols"

    def rows(self, n, gaps):
        return super().rows(n, gaps)[:, 0]

    @cached_property
    def model(self):
        return self.new().fit(self.training[:, 0])


class Regimes(Series):
    """hmmlearn takes no gaps, so it gets the complete series."""

    def new_peer(self):
        return hmm.GaussianHMM(
            5, "diag", n_iter=PASSES["max_iter"], tol=-np.inf, implementation="scaling", random_state=0
        )

    @cached_property
    def peer(self):
        return self.new_peer().fit(self.training)

    def beside(self, call, X, gaps):
        return "hmmlearn", partial(call, self.rows(len(X), False) if gaps else X)

    def fit(self, X, gaps):
        return self.beside(lambda rows: self.new_peer().fit(rows), X, gaps)

    def score_samples(self, X, gaps):
        return self.beside(self.peer.score, X, gaps)

    def transform(self, X, gaps):
        return self.beside(self.peer.predict_proba, X, gaps)

    def impute(self, X):
        return self.beside(lambda rows: self.peer.predict_proba(rows) @ self.peer.means_, X, True)

    def sample(self, n):
        return "hmmlearn", partial(self.peer.sample, min(n, 3000)), n / min(n, 3000)


class Lagged(Series):
    """With gaps, statsmodels' Kalman filter is timed on at most 5,000 steps."""

    large = large_with_gaps = 100_000

    @cached_property
    def params(self):
        return [self.model.intercept_, *self.model.coef_, self.model.noise_variance_]

    def kalman(self, X, ask):
        steps = np.asarray(X)[:5000, 0]
        return "statsmodels", lambda: ask(SARIMAX(steps, order=(3, 0, 0), trend="c")), len(X) / len(steps)

    def fit(self, X, gaps):
        return (
            self.kalman(X, lambda peer: peer.fit(disp=False))
            if gaps
            else ("statsmodels", lambda: AutoReg(np.asarray(X), 3).fit())
        )

    def score_samples(self, X, gaps):
        return self.kalman(X, lambda peer: peer.loglike(self.params))

    def impute(self, X):
        return self.kalman(X, lambda peer: peer.smooth(self.params, return_ssm=True))

    def sample(self, n):
        return "statsmodels", partial(
            SARIMAX(self.training[:9, 0], order=(3, 0, 0), trend="c").simulate, self.params, n
        )


class Images(Trained):
    small, large, large_with_gaps, sample_given = 100, 700, 200, None

    def rows(self, n, gaps):
        return super().rows(n, gaps).reshape(n, 6, 6)

    @cached_property
    def model(self):
        return self.new().fit(self.rows(300, False))

    def filled(self, X, gaps):
        return super().filled(X.reshape(len(X), -1), gaps)


def own_story(x):
    mean = pyro.sample("mean", dist.Normal(torch.zeros(x.shape[1]), 5.0).to_event(1))
    with pyro.plate("rows", len(x)):
        pyro.sample("x", dist.Normal(mean, 1.0).to_event(1), obs=x)


class Own(Entrant):
    has_gibbs = False
    large, large_with_gaps, transform = 20_000, 20_000, None

    def elbo(self):
        return Trace_ELBO()

    def sample(self, n):
        story = pyro.poutine.uncondition(self.model.model_)
        return "*Pyro", partial(Predictive(story, guide=self.model.guide_, num_samples=1), torch.zeros(n, 21))


def blend():
    members = [ppl.GaussianMixture(k, **PASSES).fit(table("numbers", 3000, False)) for k in (2, 5, 9)]
    return partial(ppl.Blend, members, max_iter=PASSES["max_iter"], tol=0, random_state=0, progress=False)


def gaussians(k):
    options = {"max_iter": PASSES["max_iter"] if k > 1 else 1, "tol": 0, "init_params": "k-means++", "random_state": 0}
    return lambda gaps: mixture.GaussianMixture(k, **options)


class Students(EMStudentMixture):
    """It keeps a fit that ran out of passes, as the others do."""

    def fitting_restart(self, X, random_state):
        bound, _, *params = super().fitting_restart(X, random_state)
        return bound, True, *params

    def fit(self, X):
        super().fit(np.asarray(X))
        return self

    def check_inputs(self, X):
        return super().check_inputs(np.asarray(X))


def students(gaps):
    return Students(5, tol=1e-300, max_iter=PASSES["max_iter"], fixed_df=False, init_type="k++")


def classes(k):
    options = {
        "max_iter": PASSES["max_iter"] if k > 1 else 1,
        "abs_tol": 0,
        "rel_tol": 0,
        "verbose": 0,
        "progress_bar": 0,
    }
    return lambda gaps: StepMix(k, measurement="categorical" + "_nan" * gaps, **options)


CHAIN = [(j - step, j) for j in range(17) for step in (1, 3) if j >= step]
QUIET = {"progress": False, "random_state": 0}
ENTRANTS = {
    "Gaussian": lambda: WithPeer(partial(ppl.Gaussian, **QUIET), gaussians(1)),
    "Categorical": lambda: Classes(partial(ppl.Categorical, **QUIET), classes(1)),
    "GaussianMixture": lambda: Gaussians(partial(ppl.GaussianMixture, 5, **PASSES), gaussians(5)),
    "Mixture, Student": lambda: Robust(partial(ppl.Mixture, 5, tails="student", **PASSES), students),
    "LatentClass": lambda: Classes(partial(ppl.LatentClass, 5, **PASSES), classes(5)),
    "FactorMixture": lambda: WithPeer(partial(ppl.FactorMixture, 5, 3, **PASSES), gaussians(5)),
    "PCA": lambda: Isotropic(partial(ppl.PCA, 4, **QUIET), lambda gaps: decomposition.PCA(4)),
    "FactorAnalysis": lambda: Linear(
        partial(ppl.FactorAnalysis, 4, **QUIET), lambda gaps: decomposition.FactorAnalysis(4)
    ),
    "MarkovChain": lambda: Symbols(partial(ppl.MarkovChain, 2, **PASSES)),
    "AR": lambda: Lagged(partial(ppl.AR, 3, **QUIET)),
    "HMM": lambda: Regimes(partial(ppl.HMM, 5, "gaussian", "diag", **PASSES)),
    "BayesianNetwork": lambda: Network(partial(ppl.BayesianNetwork, CHAIN, tol=1e-3, **QUIET)),
    "MarkovNetwork": lambda: Undirected(partial(ppl.MarkovNetwork, CHAIN, **PASSES | {"n_init": None})),
    "RBM": lambda: Machine(
        partial(ppl.RBM, 10, n_moves=1, **EPOCHS),
        lambda gaps: neural_network.BernoulliRBM(10, batch_size=100, n_iter=2),
    ),
    "VAE": lambda: Sampled(partial(ppl.VAE, 4, objective="elbo", n_importance_samples=32, hidden=64, **EPOCHS)),
    "NADE": lambda: Trained(partial(ppl.NADE, hidden=64, n_particles=32, **EPOCHS)),
    "MADE": lambda: Trained(partial(ppl.MADE, hidden=64, n_particles=32, n_orderings=1, **EPOCHS)),
    "RNADE": lambda: TrainedOnNumbers(partial(ppl.RNADE, 3, ordering="agnostic", n_orderings=1, hidden=64, **EPOCHS)),
    "PixelRNN": lambda: Images(partial(ppl.PixelRNN, hidden=[8], n_particles=8, **EPOCHS)),
    "PyroModel": lambda: Own(partial(ppl.PyroModel, own_story, max_iter=PASSES["max_iter"], tol=0, **QUIET)),
    "Warped": lambda: Composite(partial(ppl.Warped, ppl.GaussianMixture(5, **PASSES), **QUIET)),
    "Blend": lambda: Composite(blend()),
}
