"""The measured tables in the docs."""

import importlib
import inspect
from pathlib import Path
from typing import Any

import click

from worldmodels.cli import options
from worldmodels.cli.options import COUNT, PATH


@click.command()
@click.argument(
    "name", type=click.Choice(["fidelity", "figures", "trust", "marble", "control", "logs", "plants", "speed"])
)
@click.option("--row", "rows", multiple=True, help="Run only these rows; * is a wildcard. May be repeated.")
@click.option("--family", "families", multiple=True, help="Run only these families. May be repeated.")
@click.option("--seed", "seeds", type=click.IntRange(min=0), multiple=True, help="Run these seeds. May be repeated.")
@options.pairs("--option", "-O", "settings", help="A setting of the benchmark or of fit, such as recipe=paper.")
@click.option("--workers", type=COUNT, default=1, help="Jobs at a time, one thread each.")
@click.option("--out", "-o", type=PATH, default="results", help="The folder for results. A run goes on from them.")
def benchmark(name: str, settings: dict[str, Any], out: Path, workers: int, **chosen: Any) -> None:
    """Measure the product and print a table. docs/benchmarks.md says what each one does."""
    run = importlib.import_module(f"worldmodels.benchmarks.{name}").run
    chosen = {key: value for key, value in chosen.items() if value}
    if stray := set(chosen) - set(inspect.signature(run).parameters):
        raise click.UsageError(f"The {name} benchmark has no choice of {stray.pop()}. Leave that option out.")
    click.echo(run(out, workers=workers, **chosen, **settings))
