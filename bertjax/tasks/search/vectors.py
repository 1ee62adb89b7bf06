"""The task `embed`: one vector for each text, by the settings of a sentence-transformers folder if it came from one."""

import dataclasses
import functools
import logging
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from bertjax.data.labelled.inputs import Input
from bertjax.data.tables.output import ResultColumn
from bertjax.errors import UserError, some
from bertjax.interop import sentence_transformers
from bertjax.interop.bundle import Bundle, Embedding
from bertjax.tasks.predicting import InferenceTask, Prediction, Runnable, computed
from bertjax.tasks.search.searchers import VectorSearcher
from bertjax.text.examples import Encoding, Example, lay_out_encodings

POOLINGS = ("cls", "mean")  # Those that can be asked for. A folder may have others.

log = logging.getLogger(__name__)


class Embed(InferenceTask):
    name = "embed"
    parts = ("encoder",)
    options = ("max_length", "pooling", "normalize", "prompt", "width")
    result_columns = {"embedding": ResultColumn(element=np.float32)}

    def stream(
        self,
        model: Runnable,
        inputs: Iterable[Input],
        max_length: int | None = None,
        pooling: str | None = None,
        normalize: bool | None = None,
        prompt: str | None = None,
        width: int | None = None,
    ) -> Iterator[Prediction]:
        embedding = settings_for(model.bundle, pooling, normalize, width)
        # With another pooling it is the encoder alone, which has no prompt of its own.
        prefix = _prompt_text(embedding, prompt if prompt is not None or pooling is None else "")
        limit = model.bundle.length_limit(max_length, embedding.max_length)
        template = model.bundle.tokenizer.template

        def encode(text: str) -> Encoding:
            return model.bundle.tokenizer.encode(text.lower() if embedding.lowercase else text)

        def lay_out(given: Input) -> Example:
            first, *second = given.texts()
            if prefix is None and not sentence_transformers.has_typed_prompt(
                sentence_transformers.prompt_texts(embedding)[0], first
            ):
                raise _which_prompt(embedding)
            texts = (sentence_transformers.prompted(prefix or "", first), *second)
            return lay_out_encodings(template, [encode(text) for text in texts], limit)

        skipped = 0
        if prefix and not embedding.include_prompt:
            skipped = len(template.before) + len(encode(prefix).ids)

        # A folder normalises before it truncates. A width that was asked for keeps the length of 1.
        normalizes_again = embedding.truncate_dim and (normalize or (width and embedding.normalize))

        def compute(chunk: list[Example]) -> Iterator[Prediction]:
            for vector in model.network.text_vectors(chunk, embedding, skipped):
                if normalizes_again:
                    vector = vector / max(np.linalg.norm(vector), 1e-12)
                yield {"embedding": vector.copy()}  # A view would be read-only, and keep its whole batch alive.

        return computed(model, ((given.where, lay_out(given)) for given in inputs), compute)


def saved_searcher(model: Runnable, max_length: int | None = None, width: int | None = None) -> VectorSearcher:
    """Returns how a saved model searches, with its own prompts. Any but an embedder gives its last layer's mean."""
    settings = settings_for(model.bundle)
    if settings.similarity not in ("cosine", "dot"):
        raise UserError(f"This model compares vectors by {settings.similarity}, and bertjax only by cosine or dot.")
    normalize = True if settings.similarity == "cosine" else None
    stream = functools.partial(Embed().stream, model, max_length=max_length, normalize=normalize, width=width)
    stream([], prompt="")  # It checks the options.

    def embed(noun: str, prompt: str | None, texts: Sequence[str]) -> np.ndarray:
        inputs = (Input(f"The {noun} {text[:40]!r}...", {"text": text}) for text in texts)
        return np.stack([result["embedding"] for result in stream(inputs, prompt=prompt or "")])

    of_queries, of_documents = sentence_transformers.prompt_names(settings)
    return VectorSearcher(
        functools.partial(embed, "query", of_queries), functools.partial(embed, "document", of_documents)
    )


def with_and_without_prompts(start: Bundle, query_prompt: str, document_prompt: str) -> list[Bundle]:
    """Returns a run's initial embedder as it came and, if the run's prompts are others, with those.

    Some models need prompts that they do not store, so a fair baseline is the better of the two.
    """
    own = start.embedding
    if own is None or sentence_transformers.prompt_texts(own) == (query_prompt, document_prompt):
        return [start]
    return [
        start,
        dataclasses.replace(start, embedding=sentence_transformers.with_prompts(own, query_prompt, document_prompt)),
    ]


def settings_for(
    bundle: Bundle, pooling: str | None = None, normalize: bool | None = None, width: int | None = None
) -> Embedding:
    """Returns a model's own settings for embedding, as the options change them."""
    embedding = bundle.embedding or Embedding()
    if pooling is not None:
        if pooling not in POOLINGS:
            raise UserError(f"pooling={pooling!r} is not one of {', '.join(POOLINGS)}.")
        # The encoder alone: all the rest was trained together with the folder's own pooling.
        embedding = dataclasses.replace(
            embedding, pooling=pooling, dense=(), default_prompt=None, truncate_dim=None, problem=None
        )
    if normalize is not None:
        embedding = dataclasses.replace(embedding, normalize=bool(normalize))
    if embedding.problem:
        raise UserError(
            f"This sentence-transformers model has {embedding.problem}, which bertjax cannot follow. Run it with "
            "sentence-transformers, or choose --pooling to embed with its encoder alone."
        )
    if embedding.pooling == "cls" and bundle.config.causal:
        raise UserError("In a left-to-right model the first token sees none of the text. Use --pooling mean.")
    if width is not None:
        whole = embedding.width(bundle.config.hidden_size)
        if not 1 <= width <= whole:
            raise UserError(f"width={width} must be from 1 to {whole}, the size of this model's vectors.")
        embedding = dataclasses.replace(embedding, truncate_dim=width)
    return embedding


def _prompt_text(embedding: Embedding, name: str | None) -> str | None:
    """Returns what goes before each text, or None if the user has to choose. The empty name asks for no prompt."""
    if name is None and not embedding.default_prompt:
        return _unasked_prompt(embedding)
    if name is None:
        name = embedding.default_prompt
    if not name:
        return ""
    if not embedding.prompts:
        raise UserError(f"This model stores no prompts, so it has no {name!r}. Put any prefix in the texts themselves.")
    if name not in embedding.prompts:
        raise UserError(f"This model has no prompt {name!r}. It has {some(list(map(repr, embedding.prompts)))}.")
    return embedding.prompts[name]


def _unasked_prompt(embedding: Embedding) -> str | None:
    """Returns the prompt for a model that has no default one. A text with none must be what it knows as a document."""
    query, document = sentence_transformers.prompt_texts(embedding)
    if query == document:
        return query
    if document:
        return None
    log.info("The texts are embedded as documents. For queries, this model needs --prompt query.")
    return ""


def _which_prompt(embedding: Embedding) -> UserError:
    (query_name, document_name), (query, document) = (
        sentence_transformers.prompt_names(embedding),
        sentence_transformers.prompt_texts(embedding),
    )
    return UserError(
        f"This model was trained with {query!r} before each query and {document!r} before each document. Say which "
        f"these texts are, with --prompt {query_name or ''!r} or --prompt {document_name!r} (in Python, prompt=). "
        "--prompt '' adds nothing."
    )
