"""A step on plain columns, traced once and run by ONNX Runtime: a torch call a layer costs more than the layer."""

import io
import warnings
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.encoding.columns import FEW
from worldmodels.encoding.encoding import Encoding
from worldmodels.models.choosers import GivenNoise
from worldmodels.models.outcome import Outcome
from worldmodels.models.step import Step

_ROWS_A_PASS = 2048  # keeps the activations in cache
_MOST_CHOICES = 32
_LEAST_WAIT = np.float32(1e-10)


def can_export(encoding: Encoding) -> bool:
    """Grids branch on their values, and ONNX has no sorted search, which long vocabularies need."""
    short = all(len(values) <= FEW for values in encoding.readings.vocabularies.values())
    return short and len(encoding.changes.options) <= _MOST_CHOICES and not any(encoding.layout.parts)


class _Flat(nn.Module):
    """(inputs, noise) to one matrix: the next columns, then terminated, reward and known."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step
        self.used = (0, 0)

    def forward(self, inputs: Tensor, waits: Tensor, normal: Tensor) -> Tensor:
        encoding, noise = self.step.encoding, GivenNoise(waits, normal)
        condition = encoding.condition(inputs[:, :0], inputs)
        drawn = self.step(condition, inputs, noise)
        self.used = noise.waits_used, noise.normals_used
        return torch.cat([drawn.columns, drawn.payoff, encoding.known(condition, inputs)[:, None].double()], dim=1)


class ExportedStep:
    def __init__(self, step: Step) -> None:
        import onnxruntime

        self.layout, flat = step.encoding.layout, _Flat(step).eval()
        inputs, plenty = torch.tensor(step.encoding.readings.centre).repeat(3, 1), torch.ones(3, 1 << 16)
        flat(inputs, plenty, plenty)  # to count the noise that a step takes
        self.waits, self.normals = flat.used
        names, graph = ["inputs", "waits", "normal"], io.BytesIO()
        example = (inputs, plenty[:, : self.waits], plenty[:, : self.normals])
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The tracing exporter takes a fraction of a second. The newer one takes several, before the first step.
            torch.onnx.export(
                flat,
                example,
                graph,  # type: ignore[arg-type]
                dynamo=False,
                input_names=names,
                dynamic_axes={n: [0] for n in names},
            )
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        self.session = onnxruntime.InferenceSession(graph.getvalue(), options, ["CPUExecutionProvider"])
        self.needs = {value.name for value in self.session.get_inputs()}
        self.output = [self.session.get_outputs()[0].name]

    def sample(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        inputs = batches.as_matrix((obs, action))
        if len(inputs) <= _ROWS_A_PASS:
            result = self._run(inputs, rng)
        else:
            starts = range(0, len(inputs), _ROWS_A_PASS)
            result = np.concatenate([self._run(inputs[start : start + _ROWS_A_PASS], rng) for start in starts])
        return Outcome(self.layout.write(result), result[:, -2].copy(), result[:, -3] > 0, result[:, -1] > 0)

    def _run(self, inputs: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        feed: dict[str, Any] = {"inputs": inputs}
        if "waits" in self.needs:
            # A wait of exactly 0 would let an option with no odds at all win its race.
            feed["waits"] = np.maximum(rng.standard_exponential((len(inputs), self.waits), np.float32), _LEAST_WAIT)
        if "normal" in self.needs:
            feed["normal"] = rng.standard_normal((len(inputs), self.normals), np.float32)
        result: np.ndarray = self.session.run(self.output, feed)[0]
        return result
