"""The verbs that fit, judge and use models."""

from pathlib import Path
from typing import Any

import click

import worldmodels as wm
from worldmodels.cli import options
from worldmodels.cli.options import COUNT, PATH


@click.command()
@click.argument("data", type=PATH)
@click.option("--model", "-m", "family", default="auto", help="sgan, gp-wgan, deterministic, tabular, density or auto.")
@options.pairs("--option", "-O", "settings", help="An option of the family, such as steps=2000; may be repeated.")
@click.option("--memory/--no-memory", default=None, help="Use the past or not; by default, held-out data decides.")
@click.option("--init", type=PATH, help="A model to continue from.")
@click.option(
    "--hold-out",
    type=click.FloatRange(0, 1, min_open=True, max_open=True),
    help="Keep this share of the data back, and print the model's scores on it.",
)
@click.option("--resume", is_flag=True, help="Go on from the checkpoint that a killed run left beside the output.")
@click.option("--device", default="auto")
@options.seed
@options.output("model.wm")
@options.force
def fit(
    data: Path,
    family: str,
    settings: dict[str, Any],
    hold_out: float | None,
    memory: bool | None,
    resume: bool,
    out: Path,
    force: bool,
    **common: Any,
) -> None:
    """Fit a model to a data set."""
    options.claim(out, force, data, common["init"])
    settings |= {} if memory is None else {"memory": memory}
    transitions, held_out = wm.Transitions.load(data), None
    if hold_out:
        transitions, held_out = transitions.split(hold_out, seed=common["seed"])
    checkpoint = out.with_name(f"{out.name}.checkpoint")
    if checkpoint.exists() and not resume:
        raise click.ClickException(f"{checkpoint} holds a fit that was cut short. Pass --resume, or remove that file.")
    try:
        with options.keeping_partial(out, "go on with --init {}"):
            model = wm.fit(transitions, family, checkpoint=checkpoint, **common, **settings)
    except click.ClickException:  # the partial model has taken the checkpoint's place
        checkpoint.unlink(missing_ok=True)
        raise
    model.save(out)
    click.echo(f"{model}\nSaved {out}")
    if held_out:
        click.echo(wm.evaluate(model, held_out, seed=common["seed"]))


@click.command()
@click.argument("model", type=PATH)
@click.argument("reference")
@options.env_args
@options.policy
@click.option("--steps", type=COUNT, help="Fresh steps to play in the env; 5,000 if it has no exact dynamics.")
@click.option("--draws", type=COUNT, help="Outcomes sampled for each state and action.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@click.option("--plot", type=PATH, is_flag=False, flag_value="report.png", help="Also draw the report, to this file.")
@options.seed
@options.force
def evaluate(
    model: Path,
    reference: str,
    env_args: dict[str, Any],
    policy: Path | None,
    as_json: bool,
    plot: Path | None,
    force: bool,
    **common: Any,
) -> None:
    """Score a model against held-out data or any env.

    REFERENCE is a data file or an env id.
    """
    from worldmodels.drawing import save_figure
    from worldmodels.evaluation.figures import report_figure

    options.claim(plot, force, model, policy, Path(reference))
    if _is_data(reference):
        data: Any = wm.Transitions.load(reference)
        report: Any = wm.evaluate(model, data, policy=policy, **common)
    else:
        with options.make_env(reference, env_args) as env:
            report = wm.evaluate(model, env, policy=options.load_policy(policy, env), **common)
    click.echo(report.to_json() if as_json else report)
    if plot:
        save_figure(report_figure(report), plot)
        click.echo(f"Saved {plot}", err=True)


@click.command()
@click.argument("model", type=PATH, required=False)
@click.option("--algorithm", type=click.Choice(["auto", "ppo", "dqn", "sac", "value-iteration", "mpc"]), default="auto")
@click.option("--env", "env_id", help="The real env: to compare returns in, or for --real-steps to learn from.")
@options.env_args
@click.option(
    "--steps",
    type=COUNT,
    help="Imagined steps: in all, or in each round of Dyna. By default they follow from the task.",
)
@click.option("--real-steps", type=COUNT, help="Run Dyna with this budget of real steps, and no MODEL.")
@click.option("--family", default="auto", help="The family that Dyna fits.")
@click.option("--resume", is_flag=True, help="Go on with the real steps that Dyna kept beside the output.")
@options.pairs("--option", "-O", "settings", help="An argument of the algorithm, such as gamma=0.9; may be repeated.")
@click.option("--episodes", type=click.IntRange(min=2), default=20, help="Episodes behind each printed return.")
@options.seed
@options.output("agent.zip")
@options.force
def train(
    model: Path | None,
    algorithm: str,
    env_id: str | None,
    env_args: dict[str, Any],
    steps: int | None,
    real_steps: int | None,
    family: str,
    resume: bool,
    settings: dict[str, Any],
    episodes: int,
    seed: int,
    out: Path,
    force: bool,
) -> None:
    """Train an agent or plan inside a model, or run Dyna in a real env.

    A planner is scored and not saved, since the model is all that it needs.
    """
    from worldmodels.control.agent_files import save_agent
    from worldmodels.control.agents import ALGORITHMS
    from worldmodels.data.spaces import require_same_spaces

    if (model is None) == (real_steps is None):
        raise click.UsageError("Pass either a MODEL to train in, or --env and --real-steps to run Dyna.")
    if real_steps and (env_id is None or algorithm not in ALGORITHMS):
        raise click.UsageError("Dyna needs --env, and auto, ppo, dqn or sac as its --algorithm.")
    options.claim(out if algorithm in ALGORITHMS else None, force, model)
    env = click.get_current_context().with_resource(options.make_env(env_id, env_args)) if env_id else None
    if model is None:
        assert env is not None and real_steps is not None  # noqa: PT018
        kept = out.with_suffix(".wmd")
        if kept.exists() and not resume:  # real steps are dear, so not even --force discards them
            raise click.ClickException(f"{kept} holds real steps of an earlier run. Pass --resume, or another --out.")
        options.claim(kept, resume)
        options.claim(out.with_suffix(".wm"), force)
        click.echo(f"Real steps are kept in {kept}; after an interruption, add --resume.", err=True)
        result = wm.dyna(
            ALGORITHMS[algorithm],
            env,
            real_steps=real_steps,
            model=family,
            algorithm_options=settings,
            imagined_steps=steps,
            checkpoint=kept,
            seed=seed,
        )
        world, policy = result.model, result.agent.agent
        world.save(out.with_suffix(".wm"))
        env = None  # scoring in it would go over the budget
    else:
        world = wm.load_model(model)
        if env is not None:
            require_same_spaces(world, env, "the model", "the env")
        if algorithm in ALGORITHMS:
            with options.keeping_partial(out, "it can be used as it is"):
                policy = wm.train_agent(world, ALGORITHMS[algorithm], steps=steps, seed=seed, options=settings)
        elif algorithm == "mpc":
            policy = wm.MPC(world, seed=seed, **settings)
        else:
            policy = wm.ValueIteration(world, seed=seed, **settings)
            click.echo(policy)
    if algorithm in ALGORITHMS:
        save_agent(policy, out)
        click.echo(f"Saved {out}")
    if env is None:
        click.echo(wm.estimate_return(policy, world, episodes=episodes, seed=seed))
    else:
        click.echo(wm.compare(policy, world, env, episodes=episodes, seed=seed))


@click.command()
@click.argument("model", type=PATH)
@click.argument("reference")
@options.env_args
@options.policy
@click.option("--imagined", type=COUNT, default=3, help="Imagined episodes beside the real one.")
@click.option("--steps", type=COUNT, default=100, help="The most steps to show.")
@options.seed
@options.output(None)
@options.force
def rollout(
    model: Path,
    reference: str,
    env_args: dict[str, Any],
    policy: Path | None,
    out: Path | None,
    force: bool,
    **common: Any,
) -> None:
    """Draw a real episode beside imagined ones from the same start.

    REFERENCE is an env id, or a data file whose actions are replayed.
    Pictures give rollout.gif, and anything else a plot, rollout.png.
    """
    from worldmodels.data.collect import SIMULATED, is_simulated_footage
    from worldmodels.evaluation.rollouts import beside_the_log, default_suffix, save_rollouts, side_by_side

    world = wm.load_model(model)
    out = out or Path("rollout").with_suffix(default_suffix(world))
    options.claim(out, force, model, policy, Path(reference))
    if _is_data(reference):
        if policy or env_args:
            raise click.UsageError("--policy and --arg belong to an env, and this reference is data. Leave them out.")
        data = wm.Transitions.load(reference)
        episodes, simulated = beside_the_log(world, data, **common), data.description.source == SIMULATED
    else:
        with options.make_env(reference, env_args) as env:
            episodes = side_by_side(world, env, policy=options.load_policy(policy, world), **common)
            simulated = is_simulated_footage(env)
    save_rollouts(episodes, world, out, simulated=simulated)
    click.echo(f"Saved {out}")


def _is_data(reference: str) -> bool:
    return Path(reference).is_file() or Path(reference).suffix == ".wmd"
