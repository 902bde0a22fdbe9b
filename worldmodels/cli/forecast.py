"""The verb that forecasts."""

import csv
from pathlib import Path
from typing import Any

import click

import worldmodels as wm
from worldmodels.cli import options
from worldmodels.cli.options import COUNT, PATH


@click.command()
@click.argument("model", type=PATH)
@click.argument("data", type=PATH)
@click.option("--steps", type=COUNT, default=24, help="How far to look ahead.")
@click.option(
    "--at", type=click.IntRange(min=0), help="The step of DATA to start from; by default --steps before its end."
)
@click.option("--plan", type=PATH, help="A table of actions and given columns, for the steps after DATA ends.")
@click.option("--draws", type=COUNT, default=200)
@click.option("--table", type=PATH, help="Also write each step's mean and 90% band to this CSV file.")
@options.seed
@options.output("forecast.png")
@options.force
def forecast(
    model: Path,
    data: Path,
    steps: int,
    at: int | None,
    plan: Path | None,
    table: Path | None,
    out: Path,
    force: bool,
    **common: Any,
) -> None:
    """Forecast from a point in a data set, and draw the bands.

    The logged actions and given columns drive the forecast, and what happened is drawn beside it. With --plan, the
    forecast starts where DATA ends.
    """
    from worldmodels.data.matching import matched_to
    from worldmodels.data.readers.plan import read_plan
    from worldmodels.model.state import given_of

    for path in (out, table):
        options.claim(path, force, model, data, plan)
    world = wm.load_model(model)
    log, truth = matched_to(world, wm.Transitions.load(data), str(data)), None
    if at is None:
        at = len(log) if plan else max(len(log) - steps, int(log.episode.searchsorted(log.episode[-1])))
    if at > len(log) - (plan is None):
        raise click.UsageError(f"--at is {at:,}, but {data} has only {len(log):,} steps. Pass an earlier step.")
    if plan:
        actions, given = read_plan(plan, world)
    else:
        truth = log[at : at + steps]
        truth = truth[truth.episode == 0]
        actions, given = truth.action, given_of(world, truth.next_obs)
    goes_on = at == len(log) or (at and log.episode[at - 1] == log.episode[at])
    result = world.forecast(log[:at] if goes_on else _first_obs(log[at:]), actions, given=given, **common)
    result.plot(out, truth)
    if table:
        _write(result, table)
    click.echo(f"{result}\nSaved {out}" + f" and {table}" * bool(table))


def _first_obs(log: wm.Transitions) -> Any:
    from worldmodels.data.spaces import single

    return single(log.observation_space, log.obs)


def _write(result: wm.Forecast, path: Path) -> None:
    from worldmodels.data import batches
    from worldmodels.storage.files import atomic_path

    parts = {"mean": result.mean, "5%": result.quantile(0.05), "95%": result.quantile(0.95)}
    columns = {
        f"{part} of {name}": batches.as_matrix(values)[:, index]
        for index, name in enumerate(result.obs_names)
        for part, values in parts.items()
    } | {"mean reward": result.reward.mean(axis=0), "share unknown": 1 - result.known.mean(axis=0)}
    with atomic_path(path) as scratch, scratch.open("w", newline="", encoding="utf-8") as file:
        rows = ([step, *row] for step, row in enumerate(zip(*columns.values(), strict=True), 1))
        csv.writer(file).writerows([["step", *columns], *rows])
