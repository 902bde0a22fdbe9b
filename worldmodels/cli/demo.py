"""The main job, from start to end."""

from pathlib import Path
from typing import Any

import click
import gymnasium as gym

import worldmodels as wm
from worldmodels.cli import options
from worldmodels.cli.options import COUNT


@click.command()
@click.option("--steps", type=COUNT, default=100_000, help="Real steps to collect.")
@click.option("--agent-steps", type=COUNT, default=300_000, help="Imagined steps to train PPO on.")
@options.seed
@options.output("demo.png")
@options.force
def demo(steps: int, agent_steps: int, seed: int, out: Path, force: bool) -> None:
    """Learn a slippery grid from pictures, train PPO inside the SGAN, and score it in the real env."""
    from tabulate import tabulate

    from worldmodels.drawing import save_figure
    from worldmodels.evaluation.exact_dynamics import exact_return
    from worldmodels.evaluation.figures import grid_figure

    options.claim(out, force)
    real: Any = gym.make("SGANGrid2D-v0", render_mode="ansi")
    real.reset()
    click.echo(f"The agent A must reach G past the pit X, and one move in five slips sideways.\n\n{real.render()}")
    click.echo(f"1. Collecting {steps:,} random steps, as pictures.")
    data = wm.collect(real, steps, seed=seed)

    click.echo("2. Fitting models, and scoring them against the true probabilities.\n")
    models = {family: wm.fit(data, family, seed=seed) for family in ("sgan", "tabular", "deterministic")}
    reports: Any = {family: wm.evaluate(model, real, seed=seed) for family, model in models.items()}
    rows = [(name, r.l1, r.validity, r.raw_validity) for name, r in reports.items()]
    click.echo(
        tabulate(rows, ["model", "L1 (0 to 2)", "valid", "valid before decoding"], floatfmt=("", ".3f", ".1%", ".1%"))
    )

    click.echo(f"\n3. Training PPO for {agent_steps:,} steps, only inside the SGAN.\n")
    agent = wm.train_agent(models["sgan"], steps=agent_steps, seed=seed)
    click.echo(wm.compare(agent, models["sgan"], real, episodes=1000, seed=seed))

    def value(policy: Any) -> float:
        act = policy if isinstance(policy, str) else lambda obs: policy.predict(obs, deterministic=True)[0]
        return exact_return(real, act, horizon=real.spec.max_episode_steps)

    values = {
        "optimal": value("optimal"),
        "PPO, trained in the SGAN": value(agent),
        "planned as if nothing slipped": value(wm.ValueIteration(models["deterministic"], seed=seed)),
        "random": value("random"),
    }
    span = values["optimal"] - values["random"]
    scores = [(name, expected, (expected - values["random"]) / span) for name, expected in values.items()]
    click.echo(
        "\n"
        + tabulate(scores, ["policy", "real return, exactly", "from random to optimal"], floatfmt=("", ".3f", ".1%"))
    )

    save_figure(grid_figure(real.unwrapped, reports, cell=(3, 2), action=1), out)
    click.echo(f"\nSaved the true and learned probabilities to {out}")
