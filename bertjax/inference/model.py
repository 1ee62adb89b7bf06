"""The public `Model`. JAX is imported only by a task that needs weights."""

import dataclasses
import os
import pathlib
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from bertjax import tasks
from bertjax.data.labelled.inputs import from_values
from bertjax.errors import UserError
from bertjax.inference import export
from bertjax.inference.onnx_network import OnnxNetwork
from bertjax.interop import loader, tensors
from bertjax.interop.bundle import Bundle, Change
from bertjax.model.config import PRECISIONS, ModelConfig
from bertjax.system import files
from bertjax.tasks import predicting
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.search import documents as search_documents
from bertjax.tasks.search import joined
from bertjax.tasks.search.documents import DocumentFiles
from bertjax.tasks.search.vectors import settings_for
from bertjax.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from bertjax.model.encoder import TextEncoder

_WEIGHTS_REPLACED = Change("Weights replaced from Python")
_LOADING = threading.Lock()  # So that threads which start together put the weights on the devices once.


def load(
    model: files.PathLike,
    *,
    lowercase: bool | None = None,
    strip_accents: bool | None = None,
    precision: str = "float32",
) -> "Model":
    """Loads a Hugging Face name or folder, a TF1 checkpoint, a workdir, or what `convert --to onnx` wrote.

    `lowercase` and `strip_accents` are for a model that does not store them; otherwise they are inferred.
    `precision` is that of the matrix products, "float32" or "bfloat16". The weights and results stay float32.
    """
    if found := loader.find_onnx(model):
        if precision != "float32":
            raise UserError(f"precision={precision!r} means nothing to an ONNX file, which has its own. Leave it out.")
        bundle = loader.load(found.folder, weights=False, lowercase=lowercase, strip_accents=strip_accents)
        return OnnxModel(bundle, found.folder / found.name)
    return Model(loader.load(model, lowercase=lowercase, strip_accents=strip_accents), precision=precision)


class Model:
    """A model with its tokenizer. An input is a string, a pair of strings, or a dict like a line of JSON input.

    Any number of threads may predict with one at once.
    """

    def __init__(self, bundle: Bundle, chunk_tokens: int = 1 << 15, precision: str = "float32"):
        if precision not in PRECISIONS:
            raise UserError(f"precision={precision!r} is not one of {', '.join(PRECISIONS)}.")
        self.bundle = bundle
        self.chunk_tokens = chunk_tokens  # How far its inputs are read ahead.
        self._precision = precision

    @property
    def bundle(self) -> Bundle:
        """The one home of the model's parts, so that assigning to any of them takes effect everywhere."""
        return self._bundle

    @bundle.setter
    def bundle(self, bundle: Bundle) -> None:
        self._bundle = bundle
        self._network: Any = None  # It had the old weights.

    @property
    def config(self) -> ModelConfig:
        return self.bundle.config

    @config.setter
    def config(self, config: ModelConfig) -> None:
        self.bundle = dataclasses.replace(self.bundle, config=config)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.bundle.tokenizer

    @tokenizer.setter
    def tokenizer(self, tokenizer: Tokenizer) -> None:
        self.bundle = dataclasses.replace(self.bundle, tokenizer=tokenizer)

    @property
    def params(self) -> dict[str, Any]:
        """Nested dicts of NumPy arrays. After changing one in place, assign them again: the devices have a copy."""
        return self.bundle.params

    @params.setter
    def params(self, params: Mapping[str, Any]) -> None:
        flat = {name: np.asarray(values, np.float32) for name, values in tensors.flatten(params).items()}
        history = self.bundle.history.then(_WEIGHTS_REPLACED)
        self.bundle = dataclasses.replace(self.bundle, params=tensors.unflatten(flat), history=history)

    @property
    def encoder(self) -> "TextEncoder":
        """A Flax module, whose parameters are `params["encoder"]` and whose input is `tokenizer.batch(texts)`."""
        from bertjax.model.encoder import TextEncoder

        return TextEncoder(self.config, self._precision)

    @property
    def network(self) -> Any:
        """The weights on the devices, for the tasks."""
        with _LOADING:
            if self._network is None:
                from bertjax.inference.runner import Network

                self._network = Network(self.bundle, dtype=self._precision, meanwhile=predicting.read_ahead)
            return self._network

    @property
    def parts(self) -> Collection[str]:
        """The names of the encoder and of the heads that it can run."""
        return self.params.keys()

    def predict(self, inputs: Iterable[Any], task: str | None = None, **options: Any) -> list[Prediction]:
        """One result for each input, with the keys and options of the `predict` command."""
        return list(self.stream(inputs, task, **options))

    def stream(self, inputs: Iterable[Any], task: str | None = None, **options: Any) -> Iterator[Prediction]:
        """`predict` in bounded memory, for any number of inputs."""
        chosen = tasks.named(task or tasks.default_name(self.bundle, self.parts))
        if missing := [part for part in chosen.parts if part not in self.parts]:
            raise UserError(
                f"Task {chosen.name} needs the model's {missing[0]} weights, and it has none; random ones would give "
                f"nonsense. Train that head first, or use --task {tasks.default_name(self.bundle, self.parts)}."
            )
        options = {option: value for option, value in options.items() if value is not None}
        if unknown := sorted(options.keys() - chosen.options):
            raise UserError(f"Task {chosen.name} has no option {unknown[0]}. It has {', '.join(chosen.options)}.")
        return chosen.stream(self, from_values(inputs), **options)

    def embed(self, inputs: Iterable[Any], **options: Any) -> np.ndarray:
        """Returns a float32 vector for each input, as one array [inputs, width]."""
        vectors = [result["embedding"] for result in self.stream(inputs, "embed", **options)]
        chosen = settings_for(self.bundle, options.get("pooling"), width=options.get("width"))
        return np.array(vectors, np.float32).reshape(-1, chosen.width(self.config.hidden_size))

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> Prediction:
        """The documents' `scores`, and their `order`: indices, from the best down."""
        listed = documents if isinstance(documents, str) else list(documents)  # One string is refused, not split up.
        (result,) = self.predict([{"query": query, "documents": listed}], "rerank", **options)
        return result

    def search(
        self,
        queries: str | Iterable[str],
        documents: files.PathLike | Iterable[Any],
        index: files.PathLike | None = None,
        reranker: "Model | None" = None,
        top_k: int = 10,
    ) -> list[Prediction]:
        """Returns what the `search` command writes for each query. Without an `index`, each call embeds the documents.

        `documents` is a folder or a file; or strings, or dicts with a `text` and any `id` and `title`.
        """
        joined.check(self, reranker, top_k)
        texts = [given.string("text") for given in from_values(queries)]
        is_path = isinstance(documents, str | os.PathLike)
        given = DocumentFiles(os.fspath(documents)) if is_path else search_documents.from_values(documents)  # type: ignore[arg-type]
        return list(joined.open_library(self, given, index, reranker).results(texts, top_k))

    def classify(self, inputs: Iterable[Any], **options: Any) -> list[Prediction]:
        return self.predict(inputs, "classify", **options)

    def answer(self, inputs: Iterable[Any], **options: Any) -> list[Prediction]:
        """An input is a (question, context) pair, or a dict with those keys."""
        return self.predict(inputs, "answer", **options)

    def choose(self, inputs: Iterable[Any], **options: Any) -> list[Prediction]:
        """An input is a dict with a `text` and a list of `choices`."""
        return self.predict(inputs, "choose", **options)

    def tag(self, inputs: Iterable[Any], **options: Any) -> list[Prediction]:
        return self.predict(inputs, "tag", **options)

    def save(self, folder: files.PathLike, to: str = "huggingface", int8: bool = False) -> None:
        """Writes a new folder, as `convert` does."""
        export.save(self.bundle, folder, to, int8)


class OnnxModel(Model):
    """A model that onnxruntime runs from an exported file. It has no `params`."""

    def __init__(self, bundle: Bundle, file: files.Path):
        super().__init__(bundle)
        self.file = file
        self._session = OnnxNetwork(bundle, pathlib.Path(file))

    @property
    def network(self) -> Any:
        return self._session

    @property
    def parts(self) -> Collection[str]:
        return self._session.parts

    def save(self, folder: files.PathLike, to: str = "huggingface", int8: bool = False) -> None:
        raise UserError("This model has its weights only as ONNX. Save the model that it was converted from.")


def on_all_devices(bundle: Bundle) -> Model:
    """Returns a model that all the hosts of a run work on together."""
    import jax

    from bertjax.inference.runner import Network
    from bertjax.training import sharding

    model = Model(bundle)
    model._network = Network(bundle, sharding.make_mesh({"data": jax.device_count(), "fsdp": 1, "model": 1}))
    return model
