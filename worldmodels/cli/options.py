"""What several verbs share: options, and the care of users' files."""

import ast
import contextlib
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
import gymnasium as gym

from worldmodels.storage.files import require_replaceable

PATH = click.Path(path_type=Path)
COUNT = click.IntRange(min=1)


def _parse_pairs(context: click.Context, parameter: click.Parameter, pairs: tuple[str, ...]) -> dict[str, Any]:
    """NAME=VALUE, where a value is a Python literal if it reads as one, and text otherwise."""
    parsed = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals:
            raise click.BadParameter(f"{pair!r} must have the form NAME=VALUE.")
        try:
            parsed[name] = ast.literal_eval(text.title() if text.lower() in ("true", "false", "none") else text)
        except ValueError, SyntaxError:
            parsed[name] = text
    return parsed


def pairs(*names: str, help: str) -> Callable[[Any], Any]:
    return click.option(*names, multiple=True, callback=_parse_pairs, metavar="NAME=VALUE", help=help)


env_args = pairs("--arg", "-a", "env_args", help="An argument of the env; may be repeated.")
seed = click.option("--seed", type=click.IntRange(min=0), default=0)
force = click.option("--force", is_flag=True, help="Replace an existing output.")


def policy(command: Any) -> Any:
    """The options that `load_policy` reads."""
    command = click.option(
        "--vec-normalize",
        type=click.Path(exists=True, dir_okay=False, path_type=Path),
        expose_value=False,
        callback=lambda context, _, path: context.meta.update(vec_normalize=path),
        help="The saved VecNormalize that the agent was trained under.",
    )(command)
    return click.option("--policy", type=PATH, help="An agent saved by SB3; random actions otherwise.")(command)


def output(default: str | None) -> Callable[[Any], Any]:
    return click.option("--out", "-o", type=PATH, default=default, help="The file to write.")


def claim(out: Path | None, force: bool, *inputs: Path | None) -> None:
    """Refuse a doomed or destructive output before any work is done."""
    if out is None:
        return
    if out.exists():
        if any(source and source.exists() and out.samefile(source) for source in inputs):
            raise click.ClickException(f"{out} is also an input, and is never overwritten. Choose another output.")
        require_replaceable(out)
        if not force:
            raise click.ClickException(f"{out} already exists. Choose another name, or pass --force.")
    folder = next(parent for parent in out.resolve().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise click.ClickException(f"Cannot write {out}, because {folder} is not a writable folder. Choose another.")


@contextlib.contextmanager
def keeping_partial(out: Path, advice: str, *, start: Any = None) -> Iterator[None]:
    """If the work is cut short, save what it had beside `out`, under a name that is free."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        partial = getattr(error, "partial", None)
        if not partial:
            raise
        names = (out.with_suffix(f".partial{number or ''}{out.suffix}") for number in range(sys.maxsize))
        path = next(name for name in names if not name.exists())
        (partial if start is None else start + partial).save(path)
        cause = str(error).rstrip(".") or "Interrupted"
        raise click.ClickException(f"{cause}. The work so far is in {path}; {advice.format(path)}.") from error


def make_env(env_id: str, arguments: dict[str, Any]) -> gym.Env:
    if ":" in env_id:  # `my_module:MyEnv-v0` should find a module in the working folder, as `python -m` would
        sys.path.append(str(Path.cwd()))
    return gym.make(env_id, **arguments)


def load_policy(path: Path | None, env: Any) -> Any:
    statistics = click.get_current_context().meta.get("vec_normalize")
    if path is None:
        if statistics:
            raise click.UsageError("--vec-normalize belongs to an agent. Pass that as --policy.")
        return None
    from worldmodels.control.agent_files import load_agent, load_normalizer
    from worldmodels.data.policies import RawAgent

    return RawAgent(load_agent(path), env, load_normalizer(statistics) if statistics else None)
