"""A function of rows, run by ONNX Runtime: for a small network, a torch call a layer costs more than the layer."""

import os
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from worldmodels.training.torch_state import standard_torch

MOST_ROWS = 1024  # in one call; keeps the activations in cache
_KEPT_CALLS = 512


class Call:
    """Fill `inputs`, call `run`, and read `outputs`. Handing arrays to the runtime anew costs as much as ten layers."""

    def __init__(self, session: Any, inputs: list[np.ndarray], outputs: list[np.ndarray]) -> None:
        self.inputs, self.outputs = ([array.copy() for array in arrays] for arrays in (inputs, outputs))
        self._session, self._binding = session, session.io_binding()
        sides = [(session.get_inputs(), self.inputs, self._binding.bind_input)]
        for ports, arrays, bind in [*sides, (session.get_outputs(), self.outputs, self._binding.bind_output)]:
            for port in ports:
                array = arrays[int(port.name.partition("put")[2])]
                bind(port.name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)

    def run(self) -> None:
        self._session.run_with_iobinding(self._binding)


class CompiledFunction:
    """`function` must treat its rows apart. It is recorded for a few batch sizes, and a batch is padded to the next."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], example: Sequence[np.ndarray]) -> None:
        """`example` is one row of each input."""
        self._function, self._example, self._works = function, example, True
        self._graph = lru_cache(None)(self._compile)
        self._call = lru_cache(_KEPT_CALLS)(lambda thread, size: Call(*self._graph(size)))

    def call(self, thread: int, rows: int) -> Call | None:
        """One thread's arrays, with at least `rows` rows. None means that the plain function has to be used."""
        from worldmodels.runtime.graph import Untraceable

        grain = 1 if rows == 1 else max(8, 1 << max(0, rows.bit_length() - 2))
        try:
            return self._call(thread, -(-rows // grain) * grain) if self._works else None
        except Untraceable:
            self._works = False
        except Exception as error:  # whatever the runtime dislikes, torch still gives the right answer
            self._works = False
            warnings.warn(f"Sampling falls back to torch, which is slower: {error}", stacklevel=2)
        return None

    def _compile(self, rows: int) -> tuple[Any, list[np.ndarray], list[np.ndarray]]:
        from worldmodels.runtime.graph import Graph
        from worldmodels.runtime.operators import TRANSLATORS

        inputs = [array.repeat(rows, axis=0) for array in self._example]
        with standard_torch(), torch.no_grad():
            tensors = list(map(torch.from_numpy, inputs))
            with Graph(TRANSLATORS, tensors) as graph:
                results = self._function(*tensors)
            session, outputs = _session(graph.serialised(results)), [result.numpy() for result in results]
        check = Call(session, inputs, outputs)
        check.run()
        for got, expected in zip(check.outputs, outputs, strict=True):
            if not np.allclose(got, expected, rtol=1e-2, atol=1e-2 * np.abs(expected).max(initial=0)):
                raise ValueError("ONNX Runtime's result differs from torch's")
        return session, inputs, outputs


def _session(graph: bytes) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, as the library loads
    import onnxruntime

    onnxruntime.disable_telemetry_events()  # in case the user's program loaded it first
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level, options.enable_mem_reuse = 1, 4, False
    return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
