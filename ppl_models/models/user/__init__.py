"""Your own Pyro model, with the verbs."""

from ppl_models.models.user.estimator import PyroModel

__all__ = ["PyroModel"]
