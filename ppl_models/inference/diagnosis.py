"""What is wrong with a posterior, and what to try, in plain words."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ppl_models.inference.export import import_arviz

_MOST_CHECKED = 200  # entries of each variable, evenly spaced


class PosteriorWarning(UserWarning):
    """The draws should not be trusted as they are."""


@dataclass(frozen=True, repr=False)
class Diagnosis:
    """``problems`` is empty if nothing was found. Printing it gives the whole diagnosis."""

    problems: tuple[str, ...]
    checked: str

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        return "\n".join([*(self.problems or ["No problem found."]), self.checked])


def _entries(posterior: Any) -> tuple[list[str], np.ndarray]:
    """Names and draws (chain, draw, entry) of the scalars that vary."""
    names, columns = [], []
    for name, variable in posterior.data_vars.items():
        flat = variable.values.reshape(*variable.shape[:2], -1)
        for i in range(0, flat.shape[2], 1 + flat.shape[2] // _MOST_CHECKED):
            if np.ptp(flat[..., i].astype(float)) > 0:
                index = np.unravel_index(i, variable.shape[2:])
                labels = ", ".join(str(variable[dim].values[j]) for dim, j in zip(variable.dims[2:], index))
                names.append(f"{name}[{labels}]" if labels else name)
                columns.append(flat[..., i])
    return names, np.stack(columns, -1) if columns else np.empty((0, 0, 0))


def _variational(k: float) -> Diagnosis:
    checked = f"These are independent draws from a variational guide, so R-hat does not apply. Pareto k is {k:.2f}."
    problem = (
        f"The guide misses parts of the posterior (Pareto k is {k:.2f}, above 0.7), so its intervals are probably too "
        "narrow. Use method='nuts' or 'gibbs', or a richer guide."
    )
    return Diagnosis((problem,) if k > 0.7 else (), checked)


def _mixing(names: list[str], draws: np.ndarray) -> tuple[list[str], str]:
    import xarray

    arviz, (chains, length, _) = import_arviz(), draws.shape
    data = xarray.Dataset({"all": (("chain", "draw", "entry"), draws)})
    ess = arviz.ess(data)["all"].values
    if chains < 2:
        problem = "One chain cannot show whether the sampler converged. Use chains=4."
        return [problem], f"Effective draws: {ess.min():.0f}."
    rhat, problems = arviz.rhat(data)["all"].values, []
    worst = draws[..., rhat.argmax()]
    # Chains in different modes each stay put: their halves agree with each other, though not with another chain.
    halves = worst[:, : length // 2 * 2].reshape(chains, 2, -1).mean(-1)
    if rhat.max() > 1.1 and np.ptp(halves.mean(1)) > 4 * np.ptp(halves, axis=1).max():
        problems.append(
            f"The chains sit in different modes: R-hat is {rhat.max():.2f} for {names[rhat.argmax()]}. The data allow "
            "several explanations, and more draws will not help. Look at each chain on its own, and try another number "
            "of components, some labels or a stronger prior."
        )
    elif rhat.max() > 1.01:
        problems.append(
            f"The chains disagree: R-hat is {rhat.max():.3f} for {names[rhat.argmax()]}, above 1.01. Ask for more "
            "draws. If it stays high, the data barely determine that parameter: simplify the model or strengthen the "
            "prior."
        )
    elif ess.min() < 400:
        problems.append(
            f"{names[ess.argmin()]} has only {ess.min():.0f} effective draws, fewer than 400. Ask for more draws."
        )
    return problems, f"R-hat is at most {rhat.max():.3f}, with at least {ess.min():.0f} effective draws."


def _share_with_an_idle_component(result: Any) -> float:
    weights = result["posterior"].data_vars.get("weights")
    if weights is None or weights.dims[2:] != ("component",) or not hasattr(result, "observed_data"):
        return 0.0
    return float((weights.values.min(-1) * result["observed_data"].sizes["row"] < 6).mean())


def diagnose(result: Any) -> Diagnosis:
    """Say what is wrong with the ArviZ object that ``posterior`` returned, and what to try."""
    posterior = result["posterior"]
    if posterior.attrs.get("inference_method") == "svi":
        return _variational(float(posterior.attrs["pareto_k"]))
    names, draws = _entries(posterior)
    if draws.shape[1] < 8:
        return Diagnosis(("There are too few different draws to check. Ask for more draws.",), "Nothing was checked.")
    problems, checked = _mixing(names, draws)
    if problems and (share := _share_with_an_idle_component(result)) > 0.05:
        problems.append(
            f"A component holds almost no rows in {share:.0%} of the draws, and then follows its prior. The data do "
            "not demand this many components: use fewer, or raise prior['weight_concentration']."
        )
    stats = getattr(result, "sample_stats", {})
    if "diverging" in stats and (divergent := int(stats["diverging"].sum())):
        problems.insert(
            0,
            f"{divergent} of {stats['diverging'].size} transitions diverged, so a narrow region, often where a scale "
            "nears zero, was missed. Write a hierarchical site in non-centred form (location + scale * standard "
            "normal), or raise target_accept to 0.95 or more.",
        )
    if "n_steps" in stats and (stats["n_steps"] >= 1023).mean() > 0.05:
        problems.append("Many trajectories hit the longest allowed length. Rescale or decorrelate the parameters.")
    return Diagnosis(tuple(problems), checked)
