"""The main job, on the Palmer penguins."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd

from ppl_models.inference.diagnosis import diagnose
from ppl_models.inference.export import import_arviz
from ppl_models.io.datasets import load_penguins
from ppl_models.io.modelfile import write_atomically
from ppl_models.models.mixture import Mixture
from ppl_models.plots.fit import plot_curve
from ppl_models.plots.page import Section, render_page

_SIZES = range(1, 9)


def run_demo(folder: Path, seed: int, say: Callable[[str], None]) -> None:
    """Fit, choose, impute, sample and diagnose, then write ``penguins.ppl`` and ``penguins.html`` into ``folder``."""
    folder.mkdir(parents=True, exist_ok=True)
    penguins = load_penguins()
    say(f"{len(penguins)} penguins, {penguins.shape[1]} columns, {penguins.isna().sum().sum()} gaps.")
    models = [Mixture(size, random_state=seed).fit(penguins) for size in _SIZES]
    bics = [model.bic(penguins) for model in models]
    chosen = int(np.argmin(bics))
    model = models[chosen]
    say("\nBIC by number of components (lower is better):")
    for i, (size, bic) in enumerate(zip(_SIZES, bics)):
        say(f"  {size}  {bic:8.1f}" + "  <- chosen" * (i == chosen))

    filled = model.impute(penguins)[penguins.isna().any(axis=1)]
    new = model.sample(6)
    posterior = model.posterior(penguins)
    summary = (
        import_arviz().summary(posterior, var_names=["weights", "means"], round_to=2).filter(regex="^(?!mcse|ess_tail)")
    )
    tables = [
        Section("Gaps filled", "The rows that had gaps. Each gap has its conditional mean or mode.", filled),
        Section("New penguins", "Drawn from the model's Pyro story.", new),
        Section("Posterior", f"ArviZ's summary of four chains. {diagnose(posterior)}", summary),
    ]
    for table in tables:
        say(f"\n{table.heading}. {table.text}\n{pd.DataFrame(table.content).round(2).to_string()}")

    curve = plot_curve(_SIZES, bics, "components", "BIC", chosen)
    figures = [
        Section("How many components?", f"BIC is lowest with {model.n_components}.", curve),
        Section("The story", "Each penguin picks a component z, then is drawn from it.", model.graph()),
        Section(
            "Real and simulated", "The data, coloured by component, beside the model's own rows.", model.plot(penguins)
        ),
    ]
    model.save(folder / "penguins.ppl")
    write_atomically(folder / "penguins.html", render_page("A mixture of penguins", figures + tables).encode())
    say(f"\nWrote {folder / 'penguins.ppl'} and {folder / 'penguins.html'}.")
