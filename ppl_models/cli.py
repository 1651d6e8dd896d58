"""The ``ppl-models`` command. Heavy imports wait until a command runs, so that ``--help`` answers at once."""

import functools
import gc
import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from ppl_models import __version__
from ppl_models.io.atomic import check_folder

_FILE = click.Path(path_type=Path, allow_dash=True)


def _say(message: str) -> None:
    click.echo(message, err=True)


def _one_line(message: Any) -> str:
    return " ".join(str(message).split())


@contextmanager
def _brief() -> Iterator[None]:
    """Errors and warnings take one line each."""
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _say(f"Note: {_one_line(message)}")
            yield
    except (click.exceptions.NoArgsIsHelpError, BrokenPipeError):
        raise
    except click.UsageError as error:
        raise click.UsageError(f"{_one_line(error.format_message())} See --help.") from None
    except (ValueError, TypeError, OSError, MemoryError) as error:
        raise click.ClickException(_one_line(error) or "There is not enough memory.") from error


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        with _brief():
            return super().invoke(ctx)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _brief():
            return super().parse_args(ctx, args)


def _jobs(inputs: list[Path], *outputs: Path | None) -> Any:
    """Check the paths before the slow imports and the work."""
    for path in inputs:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file at {path}.")
    taken = [path.resolve() for path in inputs]
    for output in (path for path in outputs if path is not None and path != Path("-")):
        target = check_folder(output)
        if any(target == other or (target.exists() and other.exists() and target.samefile(other)) for other in taken):
            raise ValueError(f"The output {output} is also an input or another output. Give it a name of its own.")
        taken.append(target)
    gc.disable()  # the imports make a million objects that live to the end, and searching them takes a second
    try:
        from ppl_models.models import registry  # noqa: F401
        from ppl_models.workflow import jobs
    finally:
        gc.freeze()
        gc.enable()
    return jobs


def _pairs(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
    if odd := [value for value in values if "=" not in value]:
        raise click.BadParameter(f"{odd[0]!r} is not of the form {option.metavar}.")
    pairs = (value.split("=", 1) if option.name == "given" else value.rsplit("=", 1) for value in values)
    return {name: text for name, text in pairs}


def _bounds(ctx: click.Context, option: click.Parameter, values: tuple[str, ...]) -> dict[str, tuple]:
    try:
        ends = {name: text.split(":") for name, text in _pairs(ctx, option, values).items()}
        return {name: (float(low or -math.inf), float(high or math.inf)) for name, (low, high) in ends.items()}
    except ValueError:
        raise click.BadParameter("it takes COLUMN=LOW:HIGH, such as score=0:100 or mass=0:") from None


def _reads_data(command: Callable) -> Callable:
    """The argument DATA, and the options on how to read it, which arrive as ``reading``."""

    @click.argument("data", type=_FILE)
    @click.option("--sheet", help="The worksheet, if a workbook has several.")
    @click.option("--encoding", default="utf-8", show_default=True, help="Of a text file, such as cp1252.")
    @click.option("--decimal", type=click.Choice([".", ","]), help="The decimal mark, if the file leaves it in doubt.")
    @click.option("--missing", multiple=True, help="A spelling of a gap, in place of the usual ones. Repeatable.")
    @functools.wraps(command)
    def wrapped(sheet: str | None, encoding: str, decimal: str | None, missing: tuple, **others: Any) -> None:
        command(reading=(sheet, encoding, decimal, missing or None), **others)

    return wrapped


_model = click.argument("model", type=_FILE)
_table = click.option("-o", "--output", type=_FILE, default="-", help="A table's file; by default standard output.")
_seed = click.option("--seed", type=click.IntRange(0), help="Makes the draws repeatable.")
_given = click.option("--given", multiple=True, callback=_pairs, metavar="NAME=VALUE", help="Evidence. Repeatable.")


@click.group(cls=_Commands)
@click.version_option(__version__, prog_name="ppl-models")
def main() -> None:
    """Generative models for tables with gaps, in CSV, TSV, Excel (.xlsx) or Parquet files."""


@main.command()
@_reads_data
@click.option("-o", "--output", type=click.Path(path_type=Path), required=True, help="The model's file, as NAME.ppl.")
@click.option("--model", metavar="NAME", help="One family, such as Mixture or BayesianNetwork. By default all race.")
@click.option("--time-budget", type=click.FloatRange(0, min_open=True), default=60.0, help="In seconds; by default 60.")
@click.option(
    "--type",
    "types",
    multiple=True,
    callback=_pairs,
    metavar="COLUMN=TYPE",
    help="One of real, integer, categorical and ignore. Repeatable.",
)
@click.option("--bounds", multiple=True, callback=_bounds, metavar="COLUMN=LOW:HIGH", help="Repeatable.")
@click.option("--report", "page", type=_FILE, help="The report's file; by default NAME.html.")
@click.option("--no-report", is_flag=True, help="Write only the model.")
@click.option("--seed", "random_state", type=click.IntRange(0), default=0, show_default=True)
def fit(data: Path, reading: tuple, output: Path, page: Path | None, no_report: bool, **options: Any) -> None:
    """Find the best model of DATA, and write it with a report."""
    page = None if no_report else page or output.with_suffix(".html")
    jobs = _jobs([data], output, page)
    jobs.fit(data, jobs.Reading(*reading), output, page, say=_say, **options)


@main.command()
@_model
@_reads_data
@_table
@click.option("--draw", is_flag=True, help="Draw the gaps at random, in place of their best guesses.")
@_seed
def impute(model: Path, data: Path, reading: tuple, output: Path, draw: bool, seed: int | None) -> None:
    """Copy DATA with its gaps filled, and nothing else changed."""
    jobs = _jobs([model, data], output)
    jobs.impute(model, data, jobs.Reading(*reading), output, draw, seed, _say)


@main.command()
@_model
@_reads_data
@_table
def score(model: Path, data: Path, reading: tuple, output: Path) -> None:
    """Add each row's log-likelihood and anomaly p-value to DATA."""
    jobs = _jobs([model, data], output)
    jobs.score(model, data, jobs.Reading(*reading), output, _say)


@main.command()
@_model
@click.option("-n", "--rows", type=click.IntRange(1), default=100, show_default=True, help="How many.")
@_given
@_table
@_seed
def sample(model: Path, rows: int, given: dict, output: Path, seed: int | None) -> None:
    """Draw new rows."""
    _jobs([model], output).sample(model, rows, given, output, seed)


@main.command()
@_model
@_reads_data
@click.option("-o", "--output", type=click.Path(path_type=Path), help="By default the model's name, with .html.")
def report(model: Path, data: Path, reading: tuple, output: Path | None) -> None:
    """Write the report on a model and DATA, as one HTML page."""
    jobs = _jobs([model, data], output := output or model.with_suffix(".html"))
    jobs.report(model, data, jobs.Reading(*reading), output, _say)


@main.command()
@click.argument("network", type=_FILE)
@click.argument("variables", nargs=-1)
@_given
@click.option("--method", type=click.Choice(["exact", "gibbs"]), default="exact", help="Use gibbs for an estimate.")
@_table
def query(network: Path, variables: tuple[str, ...], given: dict, method: str, output: Path) -> None:
    """Give the probabilities of VARIABLES, or of all, in a .bif, .uai or .ppl NETWORK."""
    _jobs([network], output).query(network, variables, given, method, output)


@main.command()
@click.option("-o", "--output", type=click.Path(file_okay=False, path_type=Path), default="demo-output", help="Folder.")
@click.option("--time-budget", type=click.FloatRange(0, min_open=True), default=15.0, help="In seconds; by default 15.")
@click.pass_context
def demo(ctx: click.Context, output: Path, time_budget: float) -> None:
    """Run fit, impute, score and sample on the Palmer penguins."""
    from ppl_models.io.datasets import bundled

    output.mkdir(parents=True, exist_ok=True)
    data, model = str(bundled("penguins.csv")), str(output / "penguins.ppl")
    for arguments in (
        ["fit", data, "-o", model, "--time-budget", f"{time_budget:g}"],
        ["impute", model, data, "-o", str(output / "filled.csv")],
        ["score", model, data, "-o", str(output / "scores.csv")],
        ["sample", model, "-n", "5", "--given", "species=Gentoo", "--seed", "0"],
    ):
        _say(f"\n$ ppl-models {' '.join(arguments)}")
        with (command := main.commands[arguments[0]]).make_context(arguments[0], arguments[1:], ctx.parent) as own:
            command.invoke(own)
    _say(f"\nOpen {output / 'penguins.html'} in a browser.")
