"""The verbs that make data sets."""

import csv
from pathlib import Path
from typing import Any

import click

import worldmodels as wm
from worldmodels.cli import options
from worldmodels.cli.options import COUNT, PATH

_TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".parquet", ".pq", ".jsonl", ".ndjson", ".json", ".xlsx", ".gz"}
_VIDEO_OPTIONS = {"size", "stride", "crop", "mask", "threshold", "history"}


@click.command()
@click.argument("env_id")
@options.env_args
@click.option("--steps", type=COUNT, default=50_000, help="Transitions in all, with those of --resume.")
@options.policy
@click.option("--resume", type=PATH, help="A data set to add to.")
@options.seed
@options.output("data.wmd")
@options.force
def collect(
    env_id: str,
    env_args: dict[str, Any],
    steps: int,
    policy: Path | None,
    resume: Path | None,
    seed: int,
    out: Path,
    force: bool,
) -> None:
    """Record transitions from any Gymnasium env."""
    from worldmodels.data.spaces import require_same_spaces

    options.claim(out, force, resume, policy)
    data = wm.Transitions.load(resume) if resume else None
    have = len(data) if data else 0
    if have >= steps:
        raise click.ClickException(f"{resume} already holds {have:,} transitions. Pass a larger --steps.")
    with options.make_env(env_id, env_args) as env, options.keeping_partial(out, "go on with --resume {}", start=data):
        if data:
            require_same_spaces(data, env, str(resume), "the env")
        # A resumed run must not replay the episodes that it already has.
        fresh = wm.collect(env, steps - have, policy=options.load_policy(policy, env), seed=seed + (have << 32))
    _save(data + fresh if data else fresh, out)


@click.command("import")
@click.argument("sources", nargs=-1, required=True, type=PATH)
@click.option("--obs", multiple=True, help="Table: the state's columns, repeated or joined by commas.")
@click.option("--action", multiple=True, help="Table: the action's columns.")
@click.option("--given", multiple=True, help="Table: columns that nobody controls, such as the weather.")
@click.option("--next-obs", multiple=True, help="Table: the next state's columns; the next row otherwise.")
@click.option("--reward", help="Table: the reward's column.")
@click.option("--terminated", help="Table: the column that flags an end by the system itself.")
@click.option("--truncated", help="Table: the column that flags an end of the recording.")
@click.option("--episode", help="Table: the column of episode ids.")
@click.option("--time", help="Table: the column that orders rows and shows gaps.")
@click.option("--ends", type=click.Choice(["terminated", "truncated"]), help="Table: what an unflagged end means.")
@click.option("--labels", multiple=True, help="Table: columns to read as text though they look like numbers.")
@click.option("--drop-bad-rows", is_flag=True, help="Table: skip rows with a blank or unreadable cell.")
@click.option("--missing", multiple=True, help="Table: numbers that stand for a blank, such as -9999; '' for none.")
@click.option("--time-limit", type=click.IntRange(-1), help="Table: the env's time limit, or -1 for none.")
@click.option("--interval", type=float, help="Table: keep only steps of this length in time; seconds for dates.")
@click.option("--encoding", help="Table: the text's encoding, such as cp1252 or utf-16; utf-8 by default.")
@click.option("--sheet", help="Table: the sheet of a workbook, if several have the columns.")
@click.option("--separator", help="Table: the mark between cells, if it is misread.")
@click.option("--decimal", type=click.Choice([".", ","]), help="Table: the decimal mark, if numbers hold commas.")
@click.option("--time-format", help="Table: the form of dates that are not year-first, such as %d/%m/%Y.")
@click.option("--history", type=COUNT, help="Steps in each observation: by default 1 for a table, 2 for video.")
@click.option("--size", type=COUNT, help="Video: the side of each frame; 64 by default.")
@click.option("--stride", type=COUNT, help="Video: use every n-th frame.")
@click.option("--crop", type=int, nargs=4, metavar="LEFT TOP WIDTH HEIGHT", help="Video: the part to keep.")
@click.option("--mask", type=PATH, help="Video: a picture whose black parts are blanked.")
@click.option("--threshold", type=click.FloatRange(0, min_open=True), help="Video: the least motion, in grey levels.")
@options.output("data.wmd")
@options.force
def import_(sources: tuple[Path, ...], out: Path, force: bool, **chosen: Any) -> None:
    """Read tables, videos, or a Minari data set.

    Tables need --obs, and no step crosses two files. A folder of pictures is a video.
    """
    chosen = {name: value for name, value in chosen.items() if value}
    options.claim(out, force, *sources, chosen.get("mask"))
    first = sources[0]
    is_table = "obs" in chosen or first.suffix.lower() in _TABLE_SUFFIXES
    is_minari = any((first / name).exists() for name in ("metadata.json", "data/metadata.json")) or (
        not first.exists() and not first.suffix
    )
    kind, allowed = (
        ("a table", set(chosen) - _VIDEO_OPTIONS | {"history"}) if is_table
        else ("Minari data", set()) if is_minari
        else ("video", _VIDEO_OPTIONS)
    )  # fmt: skip
    if stray := sorted(set(chosen) - allowed):
        raise click.UsageError(f"--{stray[0].replace('_', '-')} does not apply to {kind}. Leave it out.")
    if kind == "Minari data" and len(sources) > 1:
        raise click.UsageError(f"Only tables and videos can be imported several at once, and {first} is {kind}.")
    if is_table:
        if "obs" not in chosen:
            raise click.UsageError(f"Name the columns of {first} that hold the state, with --obs.")
        for name in {"obs", "action", "given", "next_obs", "labels", "missing"} & set(chosen):
            chosen[name] = [part for text in chosen[name] for part in next(csv.reader([text]))]
        _save(wm.read_table(sources, **chosen), out)
    else:
        _save(wm.read_minari(first) if is_minari else wm.read_video(sources, **chosen), out)


def _save(data: wm.Transitions, out: Path) -> None:
    data.save(out)
    click.echo(f"{data}\nSaved {out}")
