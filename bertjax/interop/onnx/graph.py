"""A graph of ONNX operators in memory, in which equal computations are one node.

JAX spells softmax, layer normalisation and GELU out in small steps, each of which would be a pass over memory. `fused`
looks at the newest node, and returns what computes the same faster, or None. So a change to how the model spells one of
them costs speed, and never correctness.
"""

import ast
import dataclasses
import hashlib
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

Size = Any  # An int, or a symbolic size of JAX's such as `2*batch_size`.
Shape = tuple[Size, ...]

# Nodes that are no ONNX operator.
INPUT = "input"
CONSTANT = "constant"
RESULT = "result"  # The result with the attribute `index`, of an operator that has several.
_RESHAPES = ("Reshape", "Squeeze", "Unsqueeze")
_SIZE_OPERATORS = {ast.Add: "Add", ast.Sub: "Sub", ast.Mult: "Mul", ast.Pow: "Pow"}
_SIZE_FUNCTIONS = {"floordiv": "Div", "mod": "Mod", "max": "Max", "min": "Min"}


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Node:
    """An operator and the tensor that it gives."""

    op: str
    inputs: tuple["Node", ...]
    attributes: dict[str, Any]
    shape: Shape
    dtype: np.dtype
    number: int  # Higher than those of its inputs.

    @property
    def array(self) -> np.ndarray:
        """A constant's value."""
        return self.attributes["array"]


@dataclasses.dataclass(frozen=True, eq=False)
class Body:
    """What a loop computes in each turn."""

    inputs: list[Node]
    outputs: list[Node]


def is_static(shape: Sequence[Size]) -> bool:
    return all(isinstance(size, int | np.integer) for size in shape)


class Graph:
    """Makes nodes. The methods that move or pick elements make none where nothing would change."""

    def __init__(self) -> None:
        self._nodes: dict[Any, Node] = {}
        self._free_sizes: dict[str, tuple[Node, int]] = {}  # An input that has each one, and on which axis.

    def node(
        self, op: str, inputs: Sequence[Node], shape: Sequence[Size], dtype: Any = None, **attributes: Any
    ) -> Node:
        """Adds a node. Without a `dtype`, it has that of its first input."""
        dtype = inputs[0].dtype if dtype is None else dtype
        return self._once((op, *inputs, *attributes.items()), op, inputs, attributes, shape, dtype)

    def input(self, shape: Shape, dtype: npt.DTypeLike) -> Node:
        node = self._once(object(), INPUT, (), {}, shape, dtype)
        for axis, size in enumerate(shape):
            self._free_sizes.setdefault(str(size), (node, axis))
        return node

    def constant(self, value: Any, dtype: npt.DTypeLike | None = None) -> Node:
        array = np.asarray(value, dtype, order="C")
        key = (array.shape, array.dtype, hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest())
        return self._once(key, CONSTANT, (), {"array": array}, array.shape, array.dtype)

    def cast(self, node: Node, dtype: npt.DTypeLike) -> Node:
        if node.dtype == dtype:
            return node
        return self.node("Cast", [node], node.shape, dtype, to=np.dtype(dtype))

    def sizes(self, sizes: Sequence[Size]) -> Node:
        """Shapes, axes or bounds as an int64 vector."""
        if is_static(sizes):
            return self.constant(sizes, np.int64)
        written = [str(size).strip().replace("^", "**") for size in sizes]
        each = [self._size(ast.parse(text, mode="eval").body) for text in written]
        return self.node("Concat", each, (len(each),), axis=0)

    def reshape(self, node: Node, shape: Sequence[Size]) -> Node:
        shape = tuple(shape)
        if node.op in _RESHAPES:
            node = node.inputs[0]
        if node.shape == shape:
            return node
        if node.op == CONSTANT:
            return self.constant(node.array.reshape(shape))
        # These two need no sizes, and let a runtime work out shapes ahead of time.
        if added := _added_unit_axes(node.shape, shape):
            return self.node("Unsqueeze", [node, self.sizes(added)], shape)
        if removed := _added_unit_axes(shape, node.shape):
            return self.node("Squeeze", [node, self.sizes(removed)], shape)
        return self.node("Reshape", [node, self.sizes(shape)], shape)

    def expand(self, node: Node, shape: Shape) -> Node:
        if node.shape == shape:
            return node
        if node.op == CONSTANT and is_static(shape):
            return self.constant(np.broadcast_to(node.array, shape))
        return self.node("Expand", [node, self.sizes(shape)], shape)

    def transpose(self, node: Node, order: Sequence[int]) -> Node:
        order = [int(axis) for axis in order]
        if node.op == "Transpose":
            order = [node.attributes["perm"][axis] for axis in order]
            node = node.inputs[0]
        if order == sorted(order):
            return node
        if node.op == CONSTANT:
            return self.constant(node.array.transpose(order))
        return self.node("Transpose", [node], [node.shape[axis] for axis in order], perm=tuple(order))

    def slice(self, node: Node, axis: int, start: Size, size: Size) -> Node:
        if size == node.shape[axis]:
            return node
        bounds = [self.sizes([bound]) for bound in (start, start + size, axis)]
        return self.node("Slice", [node, *bounds], (*node.shape[:axis], size, *node.shape[axis + 1 :]))

    def _once(
        self, key: Any, op: str, inputs: Sequence[Node], attributes: dict[str, Any], shape: Sequence[Size], dtype: Any
    ) -> Node:
        if key not in self._nodes:
            self._nodes[key] = Node(op, tuple(inputs), attributes, tuple(shape), np.dtype(dtype), len(self._nodes))
        return self._nodes[key]

    def _size(self, expression: ast.expr) -> Node:
        """int64 [1]. A symbolic size is read from how it prints, since JAX makes nothing else of it public."""
        match expression:
            case ast.Constant(number):
                return self.constant([number], np.int64)
            case ast.Name(name):
                holder, axis = self._free_sizes[name]
                return self.node("Shape", [holder], (1,), np.int64, start=axis, end=axis + 1)
            case ast.UnaryOp(ast.USub(), operand):
                return self.node("Neg", [self._size(operand)], (1,))
            case ast.BinOp(left, operator, right) if type(operator) in _SIZE_OPERATORS:
                return self.node(_SIZE_OPERATORS[type(operator)], [self._size(left), self._size(right)], (1,))
            case ast.Call(ast.Name(name), operands) if name in _SIZE_FUNCTIONS:
                return self.node(_SIZE_FUNCTIONS[name], [self._size(operand) for operand in operands], (1,))
        raise NotImplementedError(f"the size {ast.unparse(expression)}")


def needed_for(outputs: Sequence[Node]) -> list[Node]:
    """Returns these nodes and all that they read, each after its inputs."""
    found: set[Node] = set()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.inputs
    return sorted(found, key=lambda node: node.number)


def fused(graph: Graph, node: Node) -> Node:
    for fuse in (_softmax, _standardize, _scale_or_shift, _gelu):
        if better := fuse(graph, node):
            return better
    return node


def _added_unit_axes(shorter: Shape, longer: Shape) -> list[int] | None:
    """The axes of size 1 that turn one shape into the other, or None if they differ in more than that."""
    unmatched = list(shorter)
    added = []
    for axis, size in enumerate(longer):
        if unmatched and size == unmatched[0]:
            del unmatched[0]
        elif size == 1:
            added.append(axis)
        else:
            return None
    return None if unmatched else added


def _softmax(graph: Graph, node: Node) -> Node | None:
    """exp(x - max(x)), divided by its sum or multiplied by the reciprocal of that."""
    match node:
        case Node("Mul" | "Div", (Node("Exp", (Node("Sub", (scores, highest)),)) as exponentials, factor)):
            total = _without_last_axis(factor)
            if node.op == "Mul":
                total = _divisor_of_one(total)
            is_shifted = _reduces(_without_floor(_without_last_axis(highest)), "ReduceMax", scores)
            if is_shifted and _reduces(total, "ReduceSum", exponentials):
                return graph.node("Softmax", [scores], scores.shape)
    return None


def _standardize(graph: Graph, node: Node) -> Node | None:
    """(x - mean(x)) / sqrt(variance(x) + epsilon)"""
    match node:
        case Node("Mul", (Node("Sub", (values, mean)) as centred, factor)):
            pass
        case _:
            return None
    match _without_last_axis(factor):
        case Node("Reciprocal", (Node("Sqrt", (Node("Add", (variance, epsilon)),)),)) if _is_number(epsilon):
            squares = graph.node("Mul", [centred, centred], centred.shape)
            if _is_mean(_without_last_axis(mean), values) and _is_mean(variance, squares):
                ones = graph.constant(np.ones(values.shape[-1]), values.dtype)
                return graph.node("LayerNormalization", [values, ones], values.shape, epsilon=epsilon.array.item())
    return None


def _scale_or_shift(graph: Graph, node: Node) -> Node | None:
    """A layer normalisation takes in the scale that follows it, and then the bias."""
    match node:
        case Node("Mul" | "Add", (Node("LayerNormalization", (values, scale)) as norm, weights)):
            if weights.op != CONSTANT or weights.shape[-1:] != scale.shape or weights.array.size != scale.array.size:
                return None
            vector = weights.array.reshape(-1)
            if node.op == "Mul":
                inputs = [values, graph.constant(scale.array * vector)]
            else:
                inputs = [values, scale, graph.constant(vector)]
            return graph.node(norm.op, inputs, norm.shape, **norm.attributes)
    return None


def _gelu(graph: Graph, node: Node) -> Node | None:
    """erfc(-x / sqrt(2)) as erf(x / sqrt(2)) + 1, which is the spelling in which onnxruntime knows a GELU."""
    match node:
        case Node("Sub", (one, Node("Erf", (Node("Mul", (Node("Neg", (values,)), factor)),)))):
            if _is(one, 1) and _is(factor, math.sqrt(0.5)):
                scaled = graph.node("Div", [values, graph.constant(math.sqrt(2), values.dtype)], values.shape)
                return graph.node("Add", [graph.node("Erf", [scaled], values.shape), one], values.shape)
    return None


def _is_number(node: Node) -> bool:
    return node.op == CONSTANT and node.array.size == 1


def _is(node: Node, number: float) -> bool:
    return _is_number(node) and math.isclose(node.array.item(), number, rel_tol=1e-7)


def _without_last_axis(node: Node) -> Node | None:
    """What a node was before it was given a last axis of size 1."""
    match node:
        case Node("Unsqueeze", (before, _)) if node.shape == (*before.shape, 1):
            return before
    return None


def _without_floor(node: Node | None) -> Node | None:
    """x, of max(-inf, x) or of itself."""
    match node:
        case Node("Max", (floor, values)) if _is(floor, -math.inf):
            return values
    return node


def _divisor_of_one(node: Node | None) -> Node | None:
    match node:
        case Node("Div", (one, divisor)) if _is(one, 1):
            return divisor
    return None


def _reduces(node: Node | None, op: str, values: Node) -> bool:
    """Whether a node is that reduction over the last axis of `values`."""
    if node is None or node.op != op:
        return False
    operand, axes = node.inputs
    return operand is values and _is(axes, len(values.shape) - 1)


def _is_mean(node: Node | None, values: Node) -> bool:
    match node:
        case Node("Div", (total, count)):
            width = values.shape[-1:]
            return _reduces(total, "ReduceSum", values) and is_static(width) and _is(count, *width)
    return False
