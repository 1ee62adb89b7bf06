"""ONNX files: writing one from a graph, quantising it, and running it. Their packages are imported on first use."""

import contextlib
import importlib.util
import itertools
import logging
import pathlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from bertjax.errors import UserError
from bertjax.interop.onnx.graph import CONSTANT, INPUT, RESULT, Body, Node, is_static, needed_for

# Where transformers.js, Optimum and text-embeddings-inference look, inside a model's folder.
FLOAT32 = "onnx/model.onnx"
INT8 = "onnx/model_quantized.onnx"

OPSET = 18
IR_VERSION = 8  # The one that goes with that opset. onnxruntime refuses any that is newer than itself.

_PACKAGES = ("onnx", "onnxruntime")
_MOST_BYTES = 2**31 - 2**24  # Of weights in the file itself. A protocol buffer holds 2 GiB.

Arrays = dict[str, np.ndarray]


def check_packages(names: Sequence[str] = _PACKAGES) -> None:
    if missing := [name for name in names if importlib.util.find_spec(name) is None]:
        raise UserError(
            f"ONNX needs {' and '.join(missing)}. Run: pip install {' '.join(missing)} "
            "(or pip install '.[onnx]' in bertjax's source folder)."
        )


def write(file: pathlib.Path, inputs: Mapping[str, Node], outputs: Mapping[str, Node]) -> None:
    """Weights that do not fit go beside the file, with `_data` after its name."""
    import onnx

    writer = _Writer()
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    graph = writer.graph(inputs, outputs, outer_names={})
    model = onnx.helper.make_model(graph, producer_name="bertjax", ir_version=IR_VERSION, opset_imports=opsets)
    for node, name in writer.constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(node.array, name))
    is_large = sum(node.array.nbytes for node in writer.constants) > _MOST_BYTES
    file.parent.mkdir(parents=True, exist_ok=True)
    onnx.save_model(model, file, save_as_external_data=is_large, location=f"{file.name}_data")


def quantize(source: pathlib.Path, destination: pathlib.Path, spared_shape: tuple[int, int] | None = None) -> None:
    """Weight matrices and embedding tables become 8-bit, but for those of `spared_shape`.

    A matmul's other factor is quantised as the model runs, with one scale for the whole batch.
    """
    import onnx
    from onnxruntime import quantization

    graph = onnx.load_model(source, load_external_data=False).graph
    matrices = {
        tensor.name for tensor in graph.initializer if len(tensor.dims) == 2 and tuple(tensor.dims) != spared_shape
    }
    weight_input = {"MatMul": 1, "Gather": 0}
    with_weights = [node for node in graph.node if node.op_type in weight_input]
    chosen = [node.name for node in with_weights if node.input[weight_input[node.op_type]] in matrices]
    del graph, with_weights
    with _quiet_root_log():
        quantization.quantize_dynamic(
            source,
            destination,
            op_types_to_quantize=list(weight_input),
            nodes_to_quantize=chosen,
            per_channel=True,
            reduce_range=True,  # An x86 processor without VNNI overflows on products of two full bytes.
            extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT},
        )


class Session:
    """A file as a function, which passes on only the inputs that it declares. Threads may share it."""

    def __init__(self, session: Any):
        self._session = session
        self.ranks = {output.name: len(output.shape) for output in session.get_outputs()}  # Each one's number of axes.

    def __call__(self, arrays: Arrays, outputs: Sequence[str] = ()) -> Arrays:
        """Returns the named `outputs`, or else all."""
        names = list(outputs or self.ranks)
        feed = {declared.name: arrays[declared.name].astype(np.int64) for declared in self._session.get_inputs()}
        return dict(zip(names, self._session.run(names, feed), strict=True))


def open_session(file: pathlib.Path, threads: int = 0) -> Session:
    """Loads a file into onnxruntime. 0 threads means one for each core."""
    check_packages(["onnxruntime"])
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    try:
        return Session(onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"]))
    except Exception as error:  # onnxruntime's own errors have no other base class.
        raise UserError(f"onnxruntime cannot load {file}: {error}") from error


@contextlib.contextmanager
def _quiet_root_log() -> Iterator[None]:
    """The quantiser gives advice through `logging.warning`, which would also set up the user's root logger."""
    handler = logging.NullHandler()
    logging.getLogger().addHandler(handler)
    try:
        yield
    finally:
        logging.getLogger().removeHandler(handler)


class _Writer:
    """Nodes as protocol buffers. A loop's body is a graph of its own, which can read the names of the one around it."""

    def __init__(self) -> None:
        self.constants: dict[Node, str] = {}  # Of all the graphs. The outermost holds them.
        self._numbers = itertools.count()

    def graph(self, inputs: Mapping[str, Node], outputs: Mapping[str, Node], outer_names: Mapping[Node, str]) -> Any:
        from onnx import helper

        names = {**outer_names, **{node: name for name, node in inputs.items()}}
        operators = []
        for node in needed_for(list(outputs.values())):
            if node in names:
                continue
            assert node.op != INPUT, "Every input that is read must be declared."
            if node.op == CONSTANT:
                names[node] = self.constants.setdefault(node, self._new_name("constant"))
            elif node.op == RESULT:
                names[node] = f"{names[node.inputs[0]]}_{node.attributes['index']}"
            else:
                operators.append(self._operator(node, names))
                names[node] = operators[-1].name
        operators += [helper.make_node("Identity", [names[node]], [name]) for name, node in outputs.items()]
        return helper.make_graph(operators, self._new_name("graph"), _declare(inputs), _declare(outputs))

    def _operator(self, node: Node, names: Mapping[Node, str]) -> Any:
        from onnx import helper

        name = self._new_name(node.op)
        results = [name]
        attributes = dict(node.attributes)
        for key, value in node.attributes.items():
            if isinstance(value, np.dtype):
                attributes[key] = helper.np_dtype_to_tensor_dtype(value)
            elif isinstance(value, Body):
                attributes[key] = self.graph(self._named(value.inputs), self._named(value.outputs), names)
                results = [f"{name}_{index}" for index in range(len(value.outputs))]
        return helper.make_node(node.op, [names[source] for source in node.inputs], results, name, **attributes)

    def _named(self, nodes: Sequence[Node]) -> dict[str, Node]:
        return {self._new_name("step"): node for node in nodes}

    def _new_name(self, stem: str) -> str:
        return f"{stem}{next(self._numbers)}"


def _declare(nodes: Mapping[str, Node]) -> list[Any]:
    from onnx import helper

    declared = []
    for name, node in nodes.items():
        shape = [int(size) if is_static([size]) else str(size) for size in node.shape]
        declared.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(node.dtype), shape))
    return declared
