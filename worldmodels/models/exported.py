"""A step, traced once and run by ONNX Runtime: a torch call a layer costs more than the layer."""

import io
import os
import warnings
from functools import lru_cache
from threading import get_ident
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from worldmodels.data import batches
from worldmodels.data.batches import Batch
from worldmodels.encoding.columns import FEW
from worldmodels.encoding.encoding import Encoding
from worldmodels.encoding.layout import State
from worldmodels.models.choosers import GivenNoise
from worldmodels.models.outcome import Outcome
from worldmodels.models.step import Step

_ROWS_A_PASS = 2048  # keeps the activations in cache
_MOST_CHOICES = 32
_KEPT_CALLS, _KEPT_BYTES = 64, 32 << 20
_SINGLE = np.dtype(np.float32)
_INPUTS, _OUTPUTS = ["inputs", "waits", "normal"], ["columns", "payoff", "known"]


def can_export(encoding: Encoding) -> bool:
    """A grid of many moves a step loops on its values, and ONNX has no sorted search, which long vocabularies need."""
    short = all(len(values) <= FEW for values in encoding.readings.vocabularies.values())
    steady = encoding.moves is None or (encoding.moves.single and len(encoding.moves) > 1)
    return short and steady and len(encoding.changes.options) <= _MOST_CHOICES


class _Flat(nn.Module):
    """(inputs, noise) to the next columns, the payoff and `known`. A grid's cells ride behind the columns."""

    def __init__(self, step: Step) -> None:
        super().__init__()
        self.step = step
        self.used = (0, 0)

    def forward(self, inputs: Tensor, waits: Tensor, normal: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        encoding, noise, cells = self.step.encoding, GivenNoise(waits, normal), inputs[:, :0]
        if count := encoding.signature.cells:
            inputs, cells = inputs[:, :-count], inputs[:, -count:].long()
        condition = encoding.condition(cells, inputs)
        drawn = self.step(condition, inputs, noise)
        self.used = noise.waits_used, noise.normals_used
        parts = [part for part in (drawn.columns, drawn.cells.double()) if int(part.shape[1])]
        return torch.cat(parts, dim=1) if count else drawn.columns, drawn.payoff, encoding.known(condition, inputs)


def _example(step: Step) -> Tensor:
    """Inputs to trace with. The trace keeps their number of sites, so that is the most that a known state has."""
    encoding = step.encoding
    cells = np.zeros(encoding.signature.cells)
    if encoding.moves and encoding.support:
        anchors = step.generator.grid.finder.anchors.numpy()
        cells[:] = anchors.argmin()
        cells[: int(encoding.support.high[-len(anchors) :][anchors].sum())] = anchors.argmax()
    return torch.tensor(np.r_[encoding.readings.centre, cells]).repeat(3, 1)


class ExportedStep:
    def __init__(self, step: Step) -> None:
        self.layout, flat = step.encoding.layout, _Flat(step).eval()
        self.is_plain, self.columns = not any(self.layout.parts), len(step.encoding.changes.low)
        inputs, plenty = _example(step), torch.ones(3, 1 << 16)
        outputs = flat(inputs, plenty, plenty)  # to count the noise that a step takes
        example = (inputs, *(plenty[:, :used] for used in flat.used))
        graph = io.BytesIO()
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The tracing exporter takes a fraction of a second. The newer one takes several, before the first step.
            torch.onnx.export(
                flat,
                example,
                graph,  # type: ignore[arg-type]
                dynamo=False,
                input_names=_INPUTS,
                output_names=_OUTPUTS,
                dynamic_axes={name: {0: "rows"} for name in (*_INPUTS, *_OUTPUTS)},
            )
        general, for_one = _session(graph.getvalue()), _session(graph.getvalue(), rows=1)
        examples = [tensor.numpy() for tensor in (*example, *outputs)]
        kept = min(_KEPT_CALLS, 1 + _KEPT_BYTES // (_ROWS_A_PASS * batches.row_bytes(tuple(examples))))
        self._call = lru_cache(kept)(lambda thread, rows: _Call(for_one if rows == 1 else general, examples, rows))

    def sample(self, obs: Batch, action: Batch, rng: np.random.Generator) -> Outcome:
        rows = batches.size(action)
        if rows > _ROWS_A_PASS:
            parts = (slice(start, start + _ROWS_A_PASS) for start in range(0, rows, _ROWS_A_PASS))
            return Outcome(*batches.concatenate(self.sample(*batches.take((obs, action), p), rng) for p in parts))
        call = self._call(get_ident(), rows)
        if self.is_plain:
            call.run(batches.leaves(obs) + batches.leaves(action), rng)
            next_obs, known = self.layout.write(call.columns), call.known.copy()
        else:
            now = self._read(obs)
            call.run([now.columns, now.history, *batches.leaves(action), now.cells], rng)
            columns, cells = call.columns[:, : self.columns], call.columns[:, self.columns :]
            next_obs, known = self.layout.write(columns, cells, obs, np.arange(rows)), call.known & now.familiar
        return Outcome(next_obs, call.reward.copy(), call.ends.astype(bool), known)

    def _read(self, obs: Batch) -> State:
        if self.layout.lossless:
            return self.layout.read(obs)
        first, inverse = batches.distinct(obs)  # camera frames are dear enough to read only once each
        return self.layout.read(batches.take(obs, first)).take(inverse)


def _session(graph: bytes, rows: int | None = None) -> Any:
    """Knowing the number of `rows` spares the runtime some work in each layer."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the user's program loaded it first
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_mem_reuse = 1, 3, rows is None
    if rows is not None:
        options.add_free_dimension_override_by_name("rows", rows)
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])


class _Call:
    """Arrays for one thread and one number of rows, handed to the runtime once: that costs as much as ten layers."""

    def __init__(self, session: Any, examples: list[np.ndarray], rows: int) -> None:
        arrays = [np.zeros((rows, *example.shape[1:]), example.dtype) for example in examples]
        self.inputs, self.waits, self.normal, self.columns, payoff, self.known = arrays
        self.ends, self.reward = payoff.T
        self.slots: list[np.ndarray] = []
        self.session, self.binding = session, session.io_binding()
        needed = {value.name for value in session.get_inputs()}  # a world may have no use for one kind of noise
        for name, array in zip((*_INPUTS, *_OUTPUTS), arrays, strict=True):
            if name in needed or name in _OUTPUTS:
                bind = self.binding.bind_input if name in needed else self.binding.bind_output
                bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def run(self, given: list[np.ndarray], rng: np.random.Generator) -> None:
        if not self.slots:
            parts = np.split(self.inputs, np.cumsum([array[0].size for array in given])[:-1], axis=1)
            self.slots = [part.reshape(array.shape, copy=False) for part, array in zip(parts, given, strict=True)]
        for index, array in enumerate(given):
            self.slots[index][...] = array
        rng.standard_exponential(dtype=_SINGLE, out=self.waits)
        rng.standard_normal(dtype=_SINGLE, out=self.normal)
        self.session.run_with_iobinding(self.binding)
