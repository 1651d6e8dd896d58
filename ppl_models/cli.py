"""The ``ppl-models`` command. Heavy imports wait until a command runs, so that ``--help`` answers at once."""

from pathlib import Path

import click

from ppl_models import __version__


@click.group()
@click.version_option(__version__, prog_name="ppl-models")
def main() -> None:
    """Generative models for tables with gaps."""


@main.command()
@click.option(
    "-o",
    "--output",
    type=click.Path(file_okay=False, path_type=Path),
    default="demo-output",
    show_default=True,
    help="Folder for the model and the page of figures.",
)
@click.option("--seed", type=click.IntRange(0), default=0, show_default=True, help="Seed for the fit and the draws.")
def demo(output: Path, seed: int) -> None:
    """Fit a mixture to the Palmer penguins, fill their gaps and draw new ones."""
    import matplotlib

    matplotlib.use("agg")
    from ppl_models.workflow.demo import run_demo

    try:
        run_demo(output, seed, click.echo)
    except OSError as error:
        raise click.ClickException(str(error)) from error
