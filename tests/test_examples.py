import re
import runpy
from pathlib import Path

import pytest

from worldmodels.envs.marble_scene import MarbleScene

ROOT = Path(__file__).parents[1]
SMALL = {
    "collect_then_fit": ({"steps": 2000, "fit_steps": 20}, "One imagined step: reward -0.02"),
    "ppo_in_a_model": ({"agent_steps": 1, "fit_steps": 20}, "imagined"),
    "your_own_env": ({"steps": 1000, "agent_steps": 1, "fit_steps": 20}, "Crates to order: [1-4]"),
    "value_iteration": ({"steps": 2000}, r"P\[0\]\[1\] = \[\(0\.3"),
    "mpc_new_goal": ({"episodes": 2, "fit_steps": 20, "plans": 2, "horizon": 2}, "Spin"),
    "dyna_cartpole": ({"real_steps": 20, "imagined_steps": 1, "fit_steps": 5}, "real_steps=20"),
    "why_randomness_matters": ({"steps": 2000, "fit_steps": 20}, "Planned in the sgan model"),
    "forecast_and_control": ({"fit_steps": 30, "hours": 2}, "Under MPC"),
    "video_to_env": ({"video": "simulated.mp4", "steps": 5, "autoencoder_steps": 5}, r"Saved passes\.gif"),
}


# Ray is no dependency, and its example starts a cluster.
EXAMPLES = sorted(path for path in (ROOT / "examples").glob("*.py") if path.stem != "ray_cluster")


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.stem)
def test_each_example_runs_at_small_size(path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    arguments, expected = SMALL[path.stem]
    if "video" in arguments:
        MarbleScene(passes=10).film(tmp_path / arguments["video"])
    runpy.run_path(str(path))["main"](**arguments)
    assert re.search(expected, capsys.readouterr().out)


@pytest.mark.slow
def test_the_readmes_quick_start(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1], names)
    assert names["wm"].compare(names["agent"], names["model"], names["real"], episodes=500).real.mean > 0.7
