"""A graph of ONNX operators in memory, in which equal computations are one node."""

import ast
import dataclasses
import hashlib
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
        """Without a `dtype`, it has that of its first input."""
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
    """These nodes and all that they read, each after its inputs."""
    found: set[Node] = set()
    waiting = list(outputs)
    while waiting:
        node = waiting.pop()
        if node not in found:
            found.add(node)
            waiting += node.inputs
    return sorted(found, key=lambda node: node.number)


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
