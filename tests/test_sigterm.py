import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import worldmodels as wm
from worldmodels.cli import main
from worldmodels.control.agent_files import load_agent

# Says when the work is well under way, so that the test need not guess how long that takes.
ANNOUNCING = """
import itertools, signal, sys
from gymnasium.envs.classic_control import CartPoleEnv
from torch.optim.optimizer import register_optimizer_step_post_hook
from worldmodels.cli import main

def count(*_, calls=itertools.count()):
    if next(calls) == 20:
        print("working", flush=True)

step = CartPoleEnv.step
CartPoleEnv.step = lambda *arguments: count() or step(*arguments)
register_optimizer_step_post_hook(count)
signal.signal(signal.SIGINT, getattr(signal, sys.argv[1]))
main(sys.argv[2:])
"""


@pytest.mark.parametrize(
    ("command", "on_ctrl_c", "kept", "load"),
    [
        ("collect CartPole-v1 --steps 2000000", "default_int_handler", "out.partial.wmd", wm.Transitions.load),
        ("collect CartPole-v1 --steps 2000000", "SIG_IGN", "out.partial.wmd", wm.Transitions.load),
        ("fit data.wmd -m density -O steps=1000000", "default_int_handler", "out.partial.wm", wm.load_model),
        ("train model.wm --steps 100000000", "default_int_handler", "out.partial.zip", load_agent),
    ],
    ids=["collect", "collect in the background", "fit", "train"],
)
def test_sigterm_keeps_the_work(tmp_path, quick_model, command, on_ctrl_c, kept, load):
    wm.collect("CartPole-v1", 2000, seed=0).save(tmp_path / "data.wmd")
    quick_model("FrozenLake-v1", "tabular").save(tmp_path / "model.wm")
    arguments = [sys.executable, "-c", ANNOUNCING, on_ctrl_c, *command.split(), "-o", kept.replace(".partial", "")]
    with subprocess.Popen(arguments, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            assert job.stdout.readline() == "working\n"
            job.terminate()
            errors = job.communicate(timeout=120)[1]
        finally:
            job.kill()
    assert job.returncode == 1
    assert f"Interrupted. The work so far is in {kept}" in errors
    assert load(tmp_path / kept).action_space.n in (2, 4)


def test_a_program_that_calls_main_keeps_its_own_sigterm(capsys):
    before = signal.getsignal(signal.SIGTERM)
    main(["--version"])
    with ThreadPoolExecutor() as pool:
        pool.submit(main, ["--version"]).result()
    assert signal.getsignal(signal.SIGTERM) == before
    assert capsys.readouterr().out.count(wm.__version__) == 2
