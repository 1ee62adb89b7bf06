"""A model as ONNX, in the layout that Optimum, transformers.js and text-embeddings-inference read.

The graph is traced from the functions that prediction runs, with one example in each row. It is then run on padded
batches and compared with prediction on packed rows.
"""

import dataclasses
import functools
import logging
import pathlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from bertjax import tasks
from bertjax.errors import UserError
from bertjax.inference.runner import Forward, Network
from bertjax.interop import huggingface, model_card, publish
from bertjax.interop.bundle import Bundle
from bertjax.interop.onnx import model_file, translation
from bertjax.interop.onnx.graph import Graph, Node
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.system import files
from bertjax.tasks import forwards
from bertjax.text.examples import lay_out, padded_batch

_EXECUTION = Execution(dtype="float32", scan=False)  # Unrolled, so that each layer's weights are constants.
# Attention takes long rows in blocks to save memory, and tracing must know which route to follow. The graph does not
# keep this bound.
_TRACED_LENGTHS = "sequence_length <= 256"

# Of the largest output, or of 1. It cannot be absolute: rounding alone moves ModernBERT-base's logits by 4e-4.
_TOLERANCE = 2e-4
_POOR_INT8 = 0.25  # The size of the errors, as a share of the size of the outputs.
_PROBE = (
    "The library opens at nine, and the reading room on the second floor stays open until it gets dark.",
    "Nobody expected 42 guests!",
)
_PROBE_LENGTH = 80  # Beyond ModernBERT's local window.

log = logging.getLogger(__name__)


class OnnxOutput(NamedTuple):
    forward: Forward
    column: int | None = None  # For a head whose last axis is handed out as several outputs.

    def of(self, values: Any) -> Any:
        return values if self.column is None else values[..., self.column]


def write(bundle: Bundle, destination: files.PathLike, int8: bool = False) -> None:
    publish.check_finite(bundle)
    network = Network(bundle)
    outputs = choose_outputs(bundle, network)
    try:
        input_nodes, output_nodes = _trace(bundle, network.params, outputs)
    except NotImplementedError as error:
        raise UserError(f"This model cannot be written as ONNX: it uses {error}, which has no translation.") from error

    with publish.staged(destination, last=huggingface.CONFIG) as folder:
        huggingface.save_without_weights(bundle, folder)
        _add_sizes(folder / huggingface.CONFIG, bundle.config)
        model_card.write(bundle, folder, "onnx", list(output_nodes))
        float_file, int8_file = pathlib.Path(folder, model_file.FLOAT32), pathlib.Path(folder, model_file.INT8)
        model_file.write(float_file, input_nodes, output_nodes)
        del input_nodes, output_nodes  # They hold copies of the weights.

        probe = _Probe(bundle, network, outputs)
        probe.check_float(float_file)
        if int8:
            _write_int8(float_file, int8_file, bundle.config, probe)


def choose_outputs(bundle: Bundle, network: Network) -> dict[str, OnnxOutput]:
    """Returns a model's ONNX outputs, by the names that transformers and sentence-transformers give them."""
    config, params, embedding = bundle.config, bundle.params, bundle.embedding
    if bundle.task:
        head = tasks.of_model(bundle).head(bundle.task.labels)
        forward = network.task_forward(head, _EXECUTION)
        return {
            name: OnnxOutput(forward, place if head.outputs[1:] else None) for place, name in enumerate(head.outputs)
        }

    hidden = {"last_hidden_state": OnnxOutput(forwards.LastLayer(config, _EXECUTION))}
    if embedding and embedding.problem:  # Saving the folder says so.
        return hidden
    if embedding and embedding.prompts and not embedding.include_prompt:
        log.warning(
            "Leaving out the output sentence_embedding: this model has include_prompt=false, and the graph cannot tell "
            "where a prompt ends. Pool last_hidden_state over the tokens after the prompt."
        )
        return hidden
    if embedding:
        return hidden | {"sentence_embedding": OnnxOutput(forwards.TextVectors(config, _EXECUTION, embedding))}

    heads = {}
    if "discriminator" in params:
        heads["logits"] = OnnxOutput(forwards.ReplacedLogits(config, _EXECUTION))
    elif "masked_lm" in params:
        heads["logits"] = OnnxOutput(forwards.PieceLogits(config, _EXECUTION))
    if {"pooler", "next_sentence"} <= params.keys():
        heads["seq_relationship_logits"] = OnnxOutput(forwards.NextSentenceLogits(config, _EXECUTION))
    return heads | hidden


def _add_sizes(file: files.Path, config: ModelConfig) -> None:
    """Adds two fields that text-embeddings-inference needs in config.json, and that DistilBERT calls otherwise."""
    fields = files.read_json(file)
    sizes = {"hidden_size": config.hidden_size, "num_hidden_layers": config.num_hidden_layers}
    if not sizes.keys() <= fields.keys():
        files.write_json(file, sizes | fields)


def _write_int8(float_file: pathlib.Path, file: pathlib.Path, config: ModelConfig, probe: "_Probe") -> None:
    """Quantises the file. If that is far off, it spares the feed-forwards' last matmuls, and then gives up."""
    last_matmul = (config.intermediate_size, config.hidden_size)
    for spared in dict.fromkeys([_spared_shape(config), last_matmul]):
        model_file.quantize(float_file, file, spared)
        errors = probe.relative_errors(file)
        far_off = [name for name, share in errors.items() if not share <= _POOR_INT8]
        if not far_off:
            for name, share in errors.items():
                log.info("%s: %s is off by %.1f%% of its size.", model_file.INT8, name, 100 * share)
            log.info("Before you serve it, score this folder on your own data with `bertjax evaluate`.")
            return
    raise UserError(
        f"Nothing was written: with 8-bit weights, {far_off[0]} is off by {errors[far_off[0]]:.0%} of its size, and "
        f"the limit is {_POOR_INT8:.0%}. Leave out --int8."
    )


def _spared_shape(config: ModelConfig) -> tuple[int, int] | None:
    """The shape of the matrices that int8 leaves in float32, if there are any that their shape tells apart.

    The last matmul of a gated feed-forward reads a product with huge outliers, which would set the scale for the rest.
    """
    if config.gated and config.intermediate_size != config.hidden_size:
        return config.intermediate_size, config.hidden_size
    return None


def _trace(
    bundle: Bundle, params: Params, outputs: Mapping[str, OnnxOutput]
) -> tuple[dict[str, Node], dict[str, Node]]:
    """The graph's inputs and outputs, by name."""
    names = ["input_ids", "attention_mask"]
    if bundle.config.type_vocab_size > 1:
        names.append("token_type_ids")
    shape = tuple(jax.export.symbolic_shape("batch_size, sequence_length", constraints=[_TRACED_LENGTHS]))

    def one_row(params: Params, *given: jax.Array) -> list[jax.Array]:
        batch = _batch_of_one(*given)
        results = []
        for output in outputs.values():
            values = output.forward(params, batch)[0]
            results.append(output.of(values[0] if output.forward.pools else values))
        return results

    def all_rows(params: Params, *given: jax.Array) -> list[jax.Array]:
        # The model takes the `len` of a batch, which a symbolic size cannot be.
        return jax.vmap(functools.partial(one_row, params))(*given)

    graph = Graph()
    inputs = {name: graph.input(shape, np.int64) for name in names}
    arguments = [graph.constant(leaf) for leaf in jax.tree.leaves(params)]
    arguments += [graph.cast(node, np.int32) for node in inputs.values()]
    shapes = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), params)
    with jax.default_matmul_precision("float32"):  # For products of weights, which are computed once, here.
        traced = jax.make_jaxpr(all_rows)(shapes, *(jax.ShapeDtypeStruct(shape, np.int32) for _ in names))
        return inputs, dict(zip(outputs, translation.translate(graph, traced, arguments), strict=True))


def _batch_of_one(input_ids: jax.Array, mask: jax.Array, token_type_ids: jax.Array | None = None) -> Batch:
    """What `rows.arrays` gives for one example, from arrays [length] that may be padded on either side."""
    last = jnp.max(jnp.arange(mask.shape[0]) * mask, keepdims=True)
    first = jnp.minimum(last + 1 - mask.sum(), last)  # A row of padding alone reads its first token.
    row = {
        "input_ids": input_ids,
        "token_type_ids": jnp.zeros_like(mask) if token_type_ids is None else token_type_ids,
        "example_ids": mask,
        "position_ids": (jnp.cumsum(mask) - 1) * mask,
        "first_positions": first,
        "last_positions": last,
    }
    return {name: values[None] for name, values in row.items()}


@dataclasses.dataclass
class _Probe:
    """A few texts, on which a file is compared with prediction."""

    bundle: Bundle
    network: Network
    outputs: Mapping[str, OnnxOutput]

    def __post_init__(self) -> None:
        tokenizer = self.bundle.tokenizer
        limit = min(_PROBE_LENGTH, self.bundle.config.max_position_embeddings)
        long, short = (tokenizer.encode(text).ids for text in _PROBE)
        self._examples = [
            lay_out(tokenizer.template, short, None, limit // 4 + 2),
            lay_out(tokenizer.template, long * 4, short, limit),
            lay_out(tokenizer.template, long, None, limit // 3 + 2),
        ]
        self._expected = {}
        for name, output in self.outputs.items():
            predicted = self.network.outputs(output.forward, self._examples)
            self._expected[name] = [output.of(values) for values in predicted]

    def check_float(self, file: pathlib.Path) -> None:
        for name, (found, expected) in self._compare(file).items():
            difference = np.abs(found - expected).max()
            if not difference <= _TOLERANCE * max(np.abs(expected).max(), 1):
                raise UserError(f"Nothing was written: in onnxruntime, {name} differs from ours by {difference:.2g}.")
            log.info("%s: %s is within %.1g of ours on padded batches.", model_file.FLOAT32, name, difference)

    def relative_errors(self, file: pathlib.Path) -> dict[str, float]:
        """Returns for each output the size of its errors, as a share of its own size."""
        return {
            name: float(np.linalg.norm(found - expected) / max(np.linalg.norm(expected), 1e-12))
            for name, (found, expected) in self._compare(file).items()
        }

    def _compare(self, file: pathlib.Path) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Returns for each output the file's values and ours, without padding, over two shapes of batch."""
        run = model_file.open_session(file)
        batches = [self._examples, self._examples[:1]]
        results = [run(padded_batch(examples, self.bundle.tokenizer.pad_id)) for examples in batches]
        compared = {}
        for name in self.outputs:
            found, expected = [], []
            for result in results:
                for theirs, ours in zip(result[name], self._expected[name], strict=False):
                    found.append(theirs[: len(ours)].ravel())
                    expected.append(ours.ravel())
            compared[name] = np.concatenate(found), np.concatenate(expected)
        return compared
