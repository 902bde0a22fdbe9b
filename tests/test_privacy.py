import os
import subprocess
import sys

SAMPLE = """
import os, sys
import numpy as np
import worldmodels as wm

def watch(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        print(os.environ.get("ORT_DISABLE_TELEMETRY"))

sys.addaudithook(watch)
data = wm.collect("CartPole-v1", 300, seed=0)
wm.fit(data, steps=1, progress=False).sample(data.obs, data.action, np.random.default_rng(0))
"""


def test_telemetry_is_off_before_onnx_runtime_loads_and_nothing_is_recorded(tmp_path):
    env = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_", "CI"))}
    shown = subprocess.check_output([sys.executable, "-c", SAMPLE], env=env | {"HOME": str(tmp_path)}, text=True)
    assert set(shown.split()) == {"1"}
    assert [path for path in tmp_path.rglob("*") if "onnx" in str(path.relative_to(tmp_path)).lower()] == []
