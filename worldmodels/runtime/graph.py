"""Recording the operations of a plain torch function as an ONNX graph of fixed shapes."""

import hashlib
from collections.abc import Callable, Sequence
from typing import Any

import onnx
import optree
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

_OPSET, _IR_VERSION = 18, 9
Translator = Callable[..., Any]  # (graph, result, *arguments) to the name of each result, or None for a constant


class Untraceable(Exception):
    """The function branches on its values, or uses an operation that has no translation."""


class Graph(TorchDispatchMode):
    """Whatever does not depend on an input is computed by torch as usual, and enters the graph as a constant."""

    def __init__(self, translators: dict[str, Translator], inputs: Sequence[Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._translators, self._inputs = translators, inputs
        # Holding each tensor keeps its id from being reused.
        self._names = {id(tensor): (f"input{index}", tensor) for index, tensor in enumerate(inputs)}
        # Both are keyed by their content, so that what the function computes twice is in the graph once.
        self._nodes: dict[str, onnx.NodeProto] = {}
        self._constants: dict[str, Any] = {}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or torch spends seconds importing its compiler

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        arguments: Any = args, kwargs
        if any(map(self.varies, optree.tree_leaves(arguments))) and not _is_empty(result):
            if (translate := self._translators.get(func.overloadpacket.__name__)) is None:
                raise Untraceable(func)
            names = translate(self, result, *args, **(kwargs or {}))
            for name, tensor in zip(optree.tree_leaves(names), optree.tree_leaves(result), strict=False):
                self._names[id(tensor)] = name, tensor
        return result

    def varies(self, value: Any) -> bool:
        return id(value) in self._names and value.numel() > 0

    def name(self, value: Any, dtype: torch.dtype | None = None) -> str:
        """The graph's name for a tensor, number or list, cast to `dtype`."""
        if isinstance(value, str):
            return value
        if self.varies(value):
            name = self._names[id(value)][0]
            return name if dtype in (None, value.dtype) else self.node("Cast", name, to=onnx_type(dtype))
        array = torch.as_tensor(value, dtype=dtype).detach().numpy()
        name = f"{array.dtype}{array.shape}{hashlib.sha256(array.tobytes()).hexdigest()}"
        self._constants[name] = array
        return name

    def node(self, operator: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        sources, names = list(map(self.name, inputs)), [f"value{len(self._nodes)}.{index}" for index in range(outputs)]
        node = onnx.helper.make_node(operator, sources, names, name=names[0], **attributes)  # fusions need a name
        names = list(self._nodes.setdefault(repr((operator, sources, attributes)), node).output)
        return names[0] if outputs == 1 else names

    def serialised(self, outputs: Sequence[Tensor]) -> bytes:
        """The nodes that the varying `outputs` need. Inputs and outputs are named by their place."""
        wanted = {f"output{index}": tensor for index, tensor in enumerate(outputs) if self.varies(tensor)}
        ends = [onnx.helper.make_node("Identity", [self.name(tensor)], [name]) for name, tensor in wanted.items()]
        needed, nodes = set(wanted), []
        for node in reversed([*self._nodes.values(), *ends]):
            if needed.intersection(node.output):
                nodes.append(node)
                needed.update(node.input)
        given = {f"input{index}": tensor for index, tensor in enumerate(self._inputs) if f"input{index}" in needed}
        ports = (
            [onnx.helper.make_tensor_value_info(name, onnx_type(t.dtype), t.shape) for name, t in side.items()]
            for side in (given, wanted)
        )
        constants = [onnx.numpy_helper.from_array(a, name) for name, a in self._constants.items() if name in needed]
        graph = onnx.helper.make_graph(nodes[::-1], "step", next(ports), next(ports), constants)
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", _OPSET)])
        model.ir_version = _IR_VERSION
        return model.SerializeToString()


def onnx_type(dtype: Any) -> int:
    return onnx.helper.np_dtype_to_tensor_dtype(torch.empty(0, dtype=dtype).numpy().dtype)


def _is_empty(result: Any) -> bool:
    return isinstance(result, Tensor) and not result.numel()
