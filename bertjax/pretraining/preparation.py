"""What `prepare` does, and `train` does first: from a config to a tokenizer, a token store and a corpus report."""

import dataclasses
import functools
import hashlib
import json
import logging
from collections.abc import Sequence

from ml_collections import ConfigDict

from bertjax import config as configs
from bertjax.data.corpus import sources as corpus
from bertjax.data.corpus import store
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.errors import UserError
from bertjax.interop import loader
from bertjax.interop.bundle import Bundle
from bertjax.model.config import ModelConfig
from bertjax.pretraining import recipe as recipes
from bertjax.pretraining import summary
from bertjax.system import files, hosts
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.wordpiece import learner, vocabulary
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a config names, opened and checked, before any long work."""

    corpus_name: str
    reading: corpus.Reading
    init: Bundle | None
    tokenizer: Tokenizer | None  # None if it is still to be learned.
    model: ModelConfig
    store: files.Path

    @functools.cached_property
    def sources(self) -> list[corpus.Source]:
        """Opened last, so that a mistake in the config is reported before TFDS or a bucket is reached."""
        return corpus.open_sources(self.corpus_name, self.reading)

    def holds_records(self) -> bool:
        return not self.corpus_name.startswith("tfds:") and self.sources[0].holds_records()


def prepare(config: ConfigDict, workdir: str) -> None:
    inputs = open_inputs(config, files.path(workdir), weights=False)
    if inputs.holds_records():
        raise UserError("TFRecords need no preparing; `bertjax train` reads them as they are.")
    recipe = recipes.from_config(config, inputs.model)
    fingerprints = store.fingerprints(inputs.store, inputs.sources)
    tokenizer = inputs.tokenizer or learned_tokenizer(config, inputs, fingerprints)
    open_pipelines(config, inputs, fingerprints, tokenizer, recipe, files.path(workdir))
    log.info("The token store is ready in %s.", inputs.store)


def open_inputs(config: ConfigDict, workdir: files.Path, weights: bool) -> Inputs:
    recipes.check_is_pretraining(config)
    data = config.data
    sources, reading = corpus.required_names(data.corpus), corpus.Reading(data.layout, data.encoding, data.text_key)
    if data.weights and (
        len(data.weights) != len(sources) or not all(isinstance(w, int | float) and w >= 0 for w in data.weights)
    ):
        raise UserError(f"data.weights={data.weights} needs a number, 0 or more, for each of {len(sources)} sources.")
    casing = {"lowercase": data.lowercase, "strip_accents": data.strip_accents}
    init = loader.load(config.init, weights=weights, **casing) if config.init else None
    if (
        init
        and data.vocab
        and "data.vocab" in config.flags
        and loader.load_tokenizer(data.vocab).pieces != init.tokenizer.pieces
    ):
        raise UserError(
            f"data.vocab={data.vocab} differs from the vocabulary of init={config.init}, whose ids the weights need. "
            "Drop the flag, or grow that model's vocabulary with `bertjax vocab --extend`."
        )
    tokenizer = init.tokenizer if init else loader.load_tokenizer(data.vocab, **casing) if data.vocab else None
    model = resolve_model(config, init.config if init else None, len(tokenizer) if tokenizer else None)
    inputs = Inputs(data.corpus, reading, init, tokenizer, model, files.path(data.store or workdir / "store"))
    if tokenizer is None and inputs.holds_records():
        raise UserError("TFRecords hold only ids. Give the vocabulary that they were made with, in data.vocab.")
    return inputs


def resolve_model(config: ConfigDict, init: ModelConfig | None, pieces: int | None) -> ModelConfig:
    """The model's shape, from `init`, `bert_config` or `model.*`, with room for a vocabulary of `pieces`."""
    given = init or (loader.read_config(config.bert_config) if config.bert_config else None)
    model = configs.model_config(config, given, "init" if init else "bert_config")
    if not given and config.model.vocab_size is None:
        model = dataclasses.replace(model, vocab_size=pieces or config.data.vocab_size)
    if pieces is None:
        learner.check_size(model.vocab_size)
    elif pieces > model.vocab_size:
        raise UserError(
            f"The vocabulary has {pieces} entries, but model.vocab_size={model.vocab_size}. Leave that key unset, and "
            "it follows the vocabulary."
        )
    elif pieces < model.vocab_size:
        log.info("The model's table has %d rows for %d pieces; the rest is padding.", model.vocab_size, pieces)
    return model


def learned_tokenizer(config: ConfigDict, inputs: Inputs, fingerprints: Sequence[str]) -> Tokenizer:
    """Learns a vocabulary from the corpus, once, and keeps it in the store."""
    lowercase = config.data.lowercase is not False
    normalizer = Normalizer(lowercase, lowercase if config.data.strip_accents is None else config.data.strip_accents)
    size = inputs.model.vocab_size
    key = hashlib.sha256(json.dumps([fingerprints, size, dataclasses.astuple(normalizer)]).encode()).hexdigest()[:16]
    file = inputs.store / f"vocab-{key}" / "vocab.txt"

    def learn() -> None:
        if not file.exists():
            log.info("Learning a vocabulary of %d pieces from the corpus.", size)
            vocabulary.write(file, learner.learn(corpus.sample(inputs.sources), size, normalizer))

    hosts.first(learn)
    return WordPiece(vocabulary.read(file), normalizer)


def open_pipelines(
    config: ConfigDict,
    inputs: Inputs,
    fingerprints: Sequence[str],
    tokenizer: Tokenizer,
    recipe: recipes.Recipe,
    workdir: files.Path,
) -> tuple[Parts, list[Pipeline]]:
    """Builds what the store lacks, makes a pipeline for each phase, and reports on the corpus in corpus.json."""
    streams = [store.ensure(inputs.store, *pair, tokenizer) for pair in zip(inputs.sources, fingerprints, strict=True)]
    parts = Parts(streams, config.data.held_out)
    pipelines = [
        Pipeline(parts, tokenizer, phase.rows, phase.batch_size, (config.seed, phase.number), config.data.weights)
        for phase in recipe.phases
    ]
    rows = [(phase.stop - phase.start) * phase.batch_size for phase in recipe.phases]
    report = summary.summarize(parts, tokenizer, list(zip(rows, (p.per_row for p in pipelines), strict=True)))
    report["token_slots"] = recipe.token_slots()
    hosts.first(lambda: summary.announce(report, config.next_sentence))
    for folder in (workdir, inputs.store):  # `plan` knows only the store.
        hosts.first(lambda folder=folder: files.write_json(folder / "corpus.json", report))  # type: ignore[misc]
    return parts, pipelines
