"""A zoo of generative models: Pyro stories that read like the textbook and fit fast."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ppl_models.distributions.autoregressive import Autoregressive
    from ppl_models.distributions.sequences import HiddenMarkov
    from ppl_models.inference.annealing import Estimate
    from ppl_models.inference.diagnosis import PosteriorWarning, diagnose
    from ppl_models.io import datasets
    from ppl_models.models.autoregressive.pixel_rnn import PixelRNN
    from ppl_models.models.autoregressive.tables import FVSBN, MADE, NADE, RNADE
    from ppl_models.models.composite.blend import Blend
    from ppl_models.models.composite.warped import Warped
    from ppl_models.models.energy.custom import EnergyModel
    from ppl_models.models.energy.rbm import RBM
    from ppl_models.models.factor_mixture import FactorMixture
    from ppl_models.models.linear.factors import PPCA, FactorAnalysis
    from ppl_models.models.linear.pca import PCA
    from ppl_models.models.mixture import GaussianMixture, LatentClass, Mixture
    from ppl_models.models.networks.bayesian import BayesianNetwork
    from ppl_models.models.networks.markov import MarkovNetwork
    from ppl_models.models.neural.conditional import ConditionalDensity
    from ppl_models.models.neural.vae import VAE
    from ppl_models.models.sequences.ar import AR
    from ppl_models.models.sequences.hmm import HMM
    from ppl_models.models.sequences.markov_chain import MarkovChain
    from ppl_models.models.single import Bernoulli, Categorical, Gaussian, JointTable
    from ppl_models.models.user import PyroModel
    from ppl_models.workflow.auto import auto_fit
    from ppl_models.workflow.comparing import compare, plot_ranking, sweep
    from ppl_models.workflow.loading import load, read_network

__version__ = "0.1.0.dev0"
__all__ = [
    "AR",
    "FVSBN",
    "HMM",
    "MADE",
    "NADE",
    "PCA",
    "PPCA",
    "RBM",
    "RNADE",
    "VAE",
    "Autoregressive",
    "BayesianNetwork",
    "Bernoulli",
    "Blend",
    "Categorical",
    "ConditionalDensity",
    "EnergyModel",
    "Estimate",
    "FactorAnalysis",
    "FactorMixture",
    "Gaussian",
    "GaussianMixture",
    "HiddenMarkov",
    "JointTable",
    "LatentClass",
    "MarkovChain",
    "MarkovNetwork",
    "Mixture",
    "PixelRNN",
    "PosteriorWarning",
    "PyroModel",
    "Warped",
    "auto_fit",
    "compare",
    "datasets",
    "diagnose",
    "load",
    "plot_ranking",
    "read_network",
    "sweep",
]

# Names resolve on first use, so that the command line answers without waiting for torch.
_HOMES = {
    "inference.diagnosis": ["PosteriorWarning", "diagnose"],
    "inference.annealing": ["Estimate"],
    "models.energy.custom": ["EnergyModel"],
    "models.energy.rbm": ["RBM"],
    "models.networks.bayesian": ["BayesianNetwork"],
    "models.networks.markov": ["MarkovNetwork"],
    "models.neural.conditional": ["ConditionalDensity"],
    "models.neural.vae": ["VAE"],
    "distributions.autoregressive": ["Autoregressive"],
    "models.autoregressive.pixel_rnn": ["PixelRNN"],
    "models.autoregressive.tables": ["FVSBN", "MADE", "NADE", "RNADE"],
    "models.factor_mixture": ["FactorMixture"],
    "models.linear.factors": ["PPCA", "FactorAnalysis"],
    "models.linear.pca": ["PCA"],
    "distributions.sequences": ["HiddenMarkov"],
    "models.sequences.ar": ["AR"],
    "models.sequences.hmm": ["HMM"],
    "models.sequences.markov_chain": ["MarkovChain"],
    "models.user": ["PyroModel"],
    "models.mixture": ["GaussianMixture", "LatentClass", "Mixture"],
    "models.single": ["Bernoulli", "Categorical", "Gaussian", "JointTable"],
    "models.composite.blend": ["Blend"],
    "models.composite.warped": ["Warped"],
    "workflow.auto": ["auto_fit"],
    "workflow.comparing": ["compare", "plot_ranking", "sweep"],
    "workflow.loading": ["load", "read_network"],
}


def __getattr__(name: str) -> Any:
    if name == "datasets":
        return import_module(f"{__name__}.io.datasets")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"{__name__}.{home}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
