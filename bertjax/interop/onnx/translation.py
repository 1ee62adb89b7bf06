"""A traced JAX function as ONNX nodes: one rule for each primitive that the model uses.

Whatever depends on the weights alone is computed here, so each matmul reads its layer's weights as a constant.
A broadcast is put off until an operator needs it, since ONNX's element-wise ones broadcast by themselves. So a node may
have size 1 on an axis where the variable that it stands for is larger.

What has no rule raises `NotImplementedError`, with its name.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from jax.extend import core

from bertjax.interop.onnx.graph import CONSTANT, RESULT, Body, Graph, Node, Shape, fused, is_static

Equation = Any  # Of a jaxpr: a primitive with its `params`, `invars` and `outvars`.

_CALLS = ("jit", "pjit", "closed_call", "custom_jvp_call", "custom_vjp_call", "checkpoint", "remat2")
_UNCHANGED = ("copy", "copy_p", "name", "optimization_barrier", "stop_gradient")
_ELEMENTWISE = {
    "abs": "Abs",
    "add": "Add",
    "and": "And",
    "cos": "Cos",
    "div": "Div",
    "eq": "Equal",
    "erf": "Erf",
    "exp": "Exp",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "log": "Log",
    "logistic": "Sigmoid",
    "lt": "Less",
    "max": "Max",
    "min": "Min",
    "mul": "Mul",
    "neg": "Neg",
    "not": "Not",
    "or": "Or",
    "sin": "Sin",
    "sqrt": "Sqrt",
    "sub": "Sub",
    "tanh": "Tanh",
}
_REDUCTIONS = {"reduce_max": "ReduceMax", "reduce_min": "ReduceMin", "reduce_sum": "ReduceSum"}


def translate(graph: Graph, traced: Any, inputs: Sequence[Node]) -> list[Node]:
    """The outputs of a jaxpr on these inputs, each with its whole shape."""
    outputs = _walk(graph, traced, inputs)
    return _expanded(graph, outputs, getattr(traced, "jaxpr", traced).outvars)


def _walk(graph: Graph, traced: Any, inputs: Sequence[Node]) -> list[Node]:
    jaxpr = getattr(traced, "jaxpr", traced)
    nodes = dict(zip(jaxpr.invars, inputs, strict=True))
    for variable, value in zip(jaxpr.constvars, getattr(traced, "consts", ()), strict=True):
        nodes[variable] = graph.constant(value, variable.aval.dtype)

    def read(variable: Any) -> Node:
        dtype = variable.aval.dtype
        if isinstance(variable, core.Literal):
            return graph.constant(variable.val, dtype)
        return nodes[variable]

    for equation in jaxpr.eqns:
        results = _apply(graph, equation, [read(variable) for variable in equation.invars])
        nodes.update(zip(equation.outvars, results, strict=True))
    return [read(variable) for variable in jaxpr.outvars]


def _apply(graph: Graph, equation: Equation, inputs: list[Node]) -> list[Node]:
    name = equation.primitive.name
    if name in _UNCHANGED:
        return inputs
    if name in _CALLS:
        return _walk(graph, equation.params.get("call_jaxpr") or equation.params["jaxpr"], inputs)
    if name == "cond" and inputs[0].op == CONSTANT:  # As for a choice by platform, whose branches all agree.
        return _walk(graph, equation.params["branches"][int(inputs[0].array)], inputs[1:])
    if name == "broadcast_in_dim":
        return [_with_new_axes(graph, equation, *inputs)]
    if _is_known(equation, inputs):
        return _computed(graph, equation, _expanded(graph, inputs, equation.invars))
    if node := _elementwise(graph, equation, inputs):
        return [fused(graph, node)]
    if name not in _RULES:
        raise NotImplementedError(f"JAX's {name}")
    results = _RULES[name](graph, equation, *_expanded(graph, inputs, equation.invars))
    return results if equation.primitive.multiple_results else [results]


def _expanded(graph: Graph, nodes: Sequence[Node], variables: Sequence[Any]) -> list[Node]:
    return [graph.expand(node, variable.aval.shape) for node, variable in zip(nodes, variables, strict=True)]


def _shape(equation: Equation) -> Shape:
    return equation.outvars[0].aval.shape


def _dtype(equation: Equation) -> np.dtype:
    return equation.outvars[0].aval.dtype


def _is_known(equation: Equation, inputs: Sequence[Node]) -> bool:
    """Whether its result is the same for every batch."""
    if equation.primitive.name == "dim_as_value" or any(node.op != CONSTANT for node in inputs):
        return False
    return all(is_static(variable.aval.shape) for variable in (*equation.invars, *equation.outvars))


def _computed(graph: Graph, equation: Equation, inputs: Sequence[Node]) -> list[Node]:
    results = equation.primitive.bind(*(node.array for node in inputs), **equation.params)
    return [graph.constant(result) for result in (results if equation.primitive.multiple_results else [results])]


def _with_new_axes(graph: Graph, equation: Equation, node: Node) -> Node:
    shape = [1] * len(_shape(equation))
    for axis, size in zip(equation.params["broadcast_dimensions"], node.shape, strict=True):
        shape[axis] = size
    return graph.reshape(node, shape)


def _elementwise(graph: Graph, equation: Equation, inputs: list[Node]) -> Node | None:
    """Translates an elementwise primitive. Returns None for any other."""
    dtype = _dtype(equation)

    def apply(op: str, *operands: Node) -> Node:
        return graph.node(op, operands, _broadcast([operand.shape for operand in operands]), dtype)

    match equation.primitive.name, inputs:
        case name, _ if name in _ELEMENTWISE:
            return apply(_ELEMENTWISE[name], *inputs)
        case "convert_element_type", [values]:
            return graph.cast(values, dtype)
        case "select_n", [condition, if_false, if_true] if condition.dtype == np.bool_:
            return apply("Where", condition, if_true, if_false)
        case "ne", _:
            return apply("Not", apply("Equal", *inputs))
        case "square", [values]:
            return apply("Mul", values, values)
        case "integer_pow", [values]:
            return apply("Pow", values, graph.constant(equation.params["y"], dtype))
        case "rsqrt", [values]:
            return apply("Reciprocal", apply("Sqrt", values))
        case "erfc", [values]:
            return apply("Sub", graph.constant(1, dtype), apply("Erf", values))
    return None


def _broadcast(shapes: Sequence[Shape]) -> Shape:
    """Returns the common shape of several, each of which has the same number of axes or none."""
    by_axis = zip(*filter(None, shapes), strict=True)
    return tuple(next((size for size in sizes if size != 1), 1) for sizes in by_axis)


def _reshape(graph: Graph, equation: Equation, values: Node) -> Node:
    if order := equation.params["dimensions"]:
        values = graph.transpose(values, order)
    return graph.reshape(values, _shape(equation))


def _squeeze(graph: Graph, equation: Equation, values: Node) -> Node:
    return graph.reshape(values, _shape(equation))


def _transpose(graph: Graph, equation: Equation, values: Node) -> Node:
    return graph.transpose(values, equation.params["permutation"])


def _slice(graph: Graph, equation: Equation, values: Node) -> Node:
    if any(stride != 1 for stride in equation.params["strides"] or ()):
        raise NotImplementedError("a slice with a stride")
    for axis, (start, size) in enumerate(zip(equation.params["start_indices"], _shape(equation), strict=True)):
        values = graph.slice(values, axis, start, size)
    return values


def _split(graph: Graph, equation: Equation, values: Node) -> list[Node]:
    pieces, start = [], 0
    for size in equation.params["sizes"]:
        pieces.append(graph.slice(values, equation.params["axis"], start, size))
        start += size
    return pieces


def _unstack(graph: Graph, equation: Equation, values: Node) -> list[Node]:
    axis = equation.params["axis"]
    pieces = [graph.slice(values, axis, index, 1) for index in range(values.shape[axis])]
    return [graph.reshape(piece, _shape(equation)) for piece in pieces]


def _concatenate(graph: Graph, equation: Equation, *pieces: Node) -> Node:
    return graph.node("Concat", pieces, _shape(equation), axis=int(equation.params["dimension"]))


def _stack(graph: Graph, equation: Equation, *pieces: Node) -> Node:
    axis, shape = int(equation.params["axis"]), _shape(equation)
    with_axis = [graph.reshape(piece, (*shape[:axis], 1, *shape[axis + 1 :])) for piece in pieces]
    return graph.node("Concat", with_axis, shape, axis=axis)


def _reduce(graph: Graph, equation: Equation, values: Node) -> Node:
    axes = graph.sizes(equation.params["axes"])
    return graph.node(_REDUCTIONS[equation.primitive.name], [values, axes], _shape(equation), keepdims=0)


def _cumsum(graph: Graph, equation: Equation, values: Node) -> Node:
    axis = graph.constant(equation.params["axis"], np.int64)
    return graph.node("CumSum", [values, axis], values.shape, reverse=int(equation.params["reverse"]))


def _size_as_value(graph: Graph, equation: Equation) -> Node:
    return graph.cast(graph.reshape(graph.sizes([equation.params["dim"]]), ()), _dtype(equation))


def _iota(graph: Graph, equation: Equation) -> Node:
    counted_axis, shape = equation.params["dimension"], _shape(equation)
    count = shape[counted_axis]
    bounds = [graph.reshape(graph.sizes([bound]), ()) for bound in (0, count, 1)]
    counting = graph.cast(graph.node("Range", bounds, (count,)), _dtype(equation))
    return graph.reshape(counting, [count if axis == counted_axis else 1 for axis in range(len(shape))])


class _Factor:
    """One side of a product. Its axes are `batch` ones, which both sides share, `summed` ones and `free` ones."""

    def __init__(self, node: Node, summed: Sequence[int], batch: Sequence[int]):
        self.node, self.summed, self.batch = node, list(summed), list(batch)
        self.free = [axis for axis in range(len(node.shape)) if axis not in (*summed, *batch)]

    def sizes(self, axes: Sequence[int]) -> list[Any]:
        return [self.node.shape[axis] for axis in axes]

    @property
    def sums_last_axis(self) -> bool:
        return self.summed == [len(self.node.shape) - 1]


def _dot(graph: Graph, equation: Equation, left_node: Node, right_node: Node) -> Node:
    (left_summed, right_summed), (left_batch, right_batch) = equation.params["dimension_numbers"]
    left = _Factor(graph.cast(left_node, _dtype(equation)), left_summed, left_batch)
    right = _Factor(graph.cast(right_node, _dtype(equation)), right_summed, right_batch)
    # Weights are quantised only on the right. Otherwise take the order that spares a transposition.
    spares_transposing = right.sums_last_axis and not left.sums_last_axis and right_node.op != CONSTANT
    if left_node.op != CONSTANT and not spares_transposing:
        return _matmul(graph, left, right)
    swapped = _matmul(graph, right, left)
    right_start = len(left.batch)
    left_start = right_start + len(right.free)
    order = [*range(right_start), *range(left_start, len(swapped.shape)), *range(right_start, left_start)]
    return graph.transpose(swapped, order)


def _matmul(graph: Graph, left: _Factor, right: _Factor) -> Node:
    """Its axes are the batch ones, the left's free ones, and the right's."""
    batch = left.sizes(left.batch)
    rows = left.sizes(left.free)
    if batch or not rows:  # Only against a plain matrix may the rows have several axes.
        rows = [math.prod(rows)]
    inner, columns = math.prod(left.sizes(left.summed)), math.prod(right.sizes(right.free))
    first = graph.reshape(graph.transpose(left.node, left.batch + left.free + left.summed), (*batch, *rows, inner))
    second = graph.transpose(right.node, right.batch + right.summed + right.free)
    product = graph.node("MatMul", [first, graph.reshape(second, (*batch, inner, columns))], (*batch, *rows, columns))
    return graph.reshape(product, (*batch, *left.sizes(left.free), *right.sizes(right.free)))


def _gather(graph: Graph, equation: Equation, table: Node, indices: Node) -> Node:
    """Translates a gather whose table's axes are each matched with a batch axis, indexed, or taken whole.

    Unlike JAX, ONNX refuses an index beyond the table, such as a position that the model does not have.
    """
    numbers, slice_sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    batch, indexed = list(numbers.operand_batching_dims), list(numbers.start_index_map)
    if indices.op == CONSTANT and len(indices.shape) == 1:  # What vmap makes of a slice.
        for axis, start in zip(indexed, indices.array.tolist(), strict=True):
            table = graph.slice(table, axis, start, slice_sizes[axis])
        return graph.reshape(table, _shape(equation))
    whole = [axis for axis in range(len(table.shape)) if axis not in batch + indexed]
    takes_windows = any(slice_sizes[axis] != table.shape[axis] for axis in whole)
    if takes_windows or sorted(indexed) != sorted(numbers.collapsed_slice_dims):
        raise NotImplementedError("a gather of windows")

    *index_axes, coordinate_axis = range(len(indices.shape))
    index_order = list(numbers.start_indices_batching_dims)
    index_order += [axis for axis in index_axes if axis not in index_order]
    shape = [*(indices.shape[axis] for axis in index_order), *(table.shape[axis] for axis in whole)]
    table = graph.transpose(table, batch + indexed + whole)
    indices = graph.transpose(indices, [*index_order, coordinate_axis])
    if not batch and len(indexed) == 1:
        found = graph.node("Gather", [table, graph.reshape(indices, indices.shape[:-1])], shape)
    else:
        found = graph.node("GatherND", [table, graph.cast(indices, np.int64)], shape, batch_dims=len(batch))

    # JAX puts the whole axes at `offset_dims`, and those of the indices in the other places.
    index_places = [place for place in range(len(shape)) if place not in numbers.offset_dims]
    places = [*(index_places[axis] for axis in index_order), *numbers.offset_dims]
    return graph.transpose(found, np.argsort(places).tolist())


def _scan(graph: Graph, equation: Equation, *inputs: Node) -> list[Node]:
    """Its inputs are constants, states and sequences, and its results states and sequences, in those orders."""
    traced = equation.params["jaxpr"]
    step = getattr(traced, "jaxpr", traced)

    def count_sequences(outer: Sequence[Any], inner: Sequence[Any]) -> int:
        return sum(whole.aval.ndim > one.aval.ndim for whole, one in zip(outer, inner, strict=True))

    sequences_in = count_sequences(equation.invars, step.invars)
    sequences_out = count_sequences(equation.outvars, step.outvars)
    states = len(step.outvars) - sequences_out
    constants = len(inputs) - states - sequences_in
    step_inputs = [graph.input(variable.aval.shape, variable.aval.dtype) for variable in step.invars[constants:]]
    body = Body(step_inputs, translate(graph, traced, [*inputs[:constants], *step_inputs]))
    direction = int(equation.params["reverse"])
    loop = graph.node(
        "Scan",
        inputs[constants:],
        shape=(),
        body=body,
        num_scan_inputs=sequences_in,
        scan_input_directions=(direction,) * sequences_in,
        scan_output_directions=(direction,) * sequences_out,
    )
    results = [variable.aval for variable in equation.outvars]
    return [graph.node(RESULT, [loop], each.shape, each.dtype, index=index) for index, each in enumerate(results)]


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_REDUCTIONS, _reduce),
    "concatenate": _concatenate,
    "cumsum": _cumsum,
    "dim_as_value": _size_as_value,
    "dot_general": _dot,
    "gather": _gather,
    "iota": _iota,
    "reshape": _reshape,
    "scan": _scan,
    "slice": _slice,
    "split": _split,
    "squeeze": _squeeze,
    "stack": _stack,
    "transpose": _transpose,
    "unstack": _unstack,
}
