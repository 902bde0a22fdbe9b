"""Torch's operations as ONNX nodes. Each translator gets the graph, torch's own result, and the arguments."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

from worldmodels.runtime.graph import Graph, Translator, Untraceable

# An operand of this value changes nothing, so the operation is left out.
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1, "Max": -math.inf, "Min": math.inf, "And": True, "Or": False}


def _elementwise(operator: str, graph: Graph, result: Tensor, *operands: Any, **options: Any) -> Any:
    if options:
        raise Untraceable(operator)
    dtype = torch.result_type(*operands) if len(operands) == 2 and result.dtype == torch.bool else result.dtype
    pairs = [operands] if operator in ("Sub", "Div") else [operands, operands[::-1]]
    for value, other in pairs if operator in _NEUTRAL else ():
        if operator == "Mul" and not graph.varies(other) and not torch.as_tensor(other).any():
            return None
        is_neutral = not graph.varies(other) and (torch.as_tensor(other) == _NEUTRAL[operator]).all()
        if is_neutral and value.shape == result.shape:
            return graph.name(value, dtype)
    return graph.node(operator, *(graph.name(_spread_out(graph, value, result), dtype) for value in operands))


def _spread_out(graph: Graph, value: Any, result: Tensor) -> Any:
    """ONNX Runtime broadcasts short rows slowly, so a constant is stored at full size."""
    return (
        value.expand_as(result)
        if isinstance(value, Tensor) and value.numel() > 1 and not graph.varies(value)
        else value
    )


def _where(graph: Graph, result: Tensor, mask: Tensor, *branches: Any) -> Any:
    if not graph.varies(mask) and mask.all() and branches[0].shape == result.shape:
        return graph.name(branches[0], result.dtype)
    mask, *branches = (_spread_out(graph, value, result) for value in (mask, *branches))  # type: ignore[assignment]
    return graph.node("Where", mask, *(graph.name(branch, result.dtype) for branch in branches))


def _clamp(graph: Graph, result: Tensor, value: Tensor, low: Any = None, high: Any = None) -> Any:
    limits = ("" if limit is None else graph.name(limit, result.dtype) for limit in (low, high))
    return graph.node("Clip", value, *limits)


def _reshape(graph: Graph, result: Tensor, value: Tensor, *_: Any, **__: Any) -> Any:
    name = graph.name(value, result.dtype)
    return name if value.shape == result.shape else graph.node("Reshape", name, list(result.shape))


def _reduce(operator: str, graph: Graph, result: Tensor, value: Tensor, dim: Any, keepdim: bool = False) -> Any:
    axes = [dim] if isinstance(dim, int) else list(dim)
    if value.numel() == result.numel():
        return _reshape(graph, result, value)
    if result.dtype != torch.bool:
        return graph.node(operator, graph.name(value, result.dtype), axes, keepdims=keepdim)
    reduced = graph.node(operator, graph.name(value, torch.float32), axes, keepdims=keepdim)
    return graph.node("Greater", reduced, graph.name(0, torch.float32))


def _matrix_product(graph: Graph, result: Tensor, *operands: Tensor) -> Any:
    *bias, left, right = operands
    if not bias and not graph.varies(right) and right.equal(torch.eye(len(right), dtype=right.dtype)):
        return graph.name(left)
    return graph.node("Gemm", left, right, *bias)


def _slice(graph: Graph, result: Tensor, value: Tensor, dim: int = 0, start: int = 0, *rest: Any) -> Any:
    if rest[1:] not in ((), (1,)):
        raise Untraceable("a slice with a step")
    if value.shape == result.shape:
        return graph.name(value)
    start = (start or 0) % value.shape[dim]
    return graph.node("Slice", value, [start], [start + result.shape[dim]], [dim])


def _index(graph: Graph, result: Tensor, value: Tensor, indices: list[Tensor | None]) -> Any:
    *skipped, index = indices
    if any(other is not None for other in skipped) or index is None or index.dtype == torch.bool:
        raise Untraceable("indexing by a mask, or along several axes")
    if not graph.varies(index) and index.dim() == 1 and (index.diff() == 1).all():  # a slice is far quicker
        return _slice(graph, result, value, len(skipped), int(index[0]))
    return graph.node("Gather", value, index, axis=len(skipped))


def _concatenate(graph: Graph, result: Tensor, values: list[Tensor], dim: int = 0) -> Any:
    names = [graph.name(value, result.dtype) for value in values if value.numel()]
    return names[0] if len(names) == 1 else graph.node("Concat", *names, axis=dim)


def _stack(graph: Graph, result: Tensor, values: list[Tensor], dim: int = 0) -> Any:
    return graph.node("Concat", *(graph.node("Unsqueeze", value, [dim]) for value in values), axis=dim)


def _pad(graph: Graph, result: Tensor, value: Tensor, pad: list[int], fill: float = 0) -> Any:
    ends = (torch.full((*value.shape[:-1], count), fill, dtype=value.dtype) for count in pad)
    return _concatenate(graph, result, [next(ends), value, next(ends)], -1)


def _top(graph: Graph, result: Any, value: Tensor, count: int, dim: int = -1, largest: bool = True) -> Any:
    return graph.node("TopK", value, [count], outputs=2, axis=dim, largest=largest)


_ELEMENTWISE = {
    **{
        name: name.title()
        for name in [
            "add",
            "sub",
            "mul",
            "div",
            "neg",
            "abs",
            "exp",
            "log",
            "sqrt",
            "sin",
            "cos",
            "sinh",
            "asinh",
            "round",
            "floor",
            "sigmoid",
        ]
    },
    "eq": "Equal",
    "lt": "Less",
    "le": "LessOrEqual",
    "gt": "Greater",
    "ge": "GreaterOrEqual",
    "minimum": "Min",
    "maximum": "Max",
    "bitwise_and": "And",
    "bitwise_or": "Or",
    "bitwise_not": "Not",
    "floor_divide": "Div",  # only ever of whole numbers that are not negative
}
_REDUCTIONS = {
    "sum": "ReduceSum",
    "logsumexp": "ReduceLogSumExp",
    "amin": "ReduceMin",
    "all": "ReduceMin",
    "amax": "ReduceMax",
    "any": "ReduceMax",
}
_RESHAPES = ("view", "_unsafe_view", "unsqueeze", "squeeze", "alias", "clone", "detach", "_to_copy")

TRANSLATORS: dict[str, Translator] = {
    **{name: partial(_elementwise, operator) for name, operator in _ELEMENTWISE.items()},
    **{name: partial(_reduce, operator) for name, operator in _REDUCTIONS.items()},
    **dict.fromkeys(_RESHAPES, _reshape),
    **dict.fromkeys(("zeros_like", "new_zeros", "new_ones"), lambda *_, **__: None),
    **dict.fromkeys(("mm", "addmm"), _matrix_product),
    "where": _where,
    "clamp": _clamp,
    "slice": _slice,
    "index": _index,
    "topk": _top,
    "cat": _concatenate,
    "stack": _stack,
    "constant_pad_nd": _pad,
    "ne": lambda graph, *arguments: graph.node("Not", _elementwise("Equal", graph, *arguments)),
    "silu": lambda graph, _, value: graph.node("Mul", value, graph.node("Sigmoid", value)),
    "select": lambda graph, _, value, dim, index: graph.node("Gather", value, index, axis=dim),
    "embedding": lambda graph, _, table, index, *__: graph.node("Gather", table, index),
    "gather": lambda graph, _, value, dim, index: graph.node("GatherElements", value, index, axis=dim),
    "scatter": lambda graph, _, value, dim, *parts: graph.node("ScatterElements", value, *parts, axis=dim),
    "scatter_add": lambda graph, _, x, dim, *parts: graph.node("ScatterElements", x, *parts, axis=dim, reduction="add"),
    "argmax": lambda graph, _, value, dim, keepdim=False: graph.node("ArgMax", value, axis=dim, keepdims=keepdim),
    "cumsum": lambda graph, _, value, dim: graph.node("CumSum", value, dim),
    "_log_softmax": lambda graph, _, value, dim, __: graph.node("LogSoftmax", value, axis=dim),
}
