"""Opens what a config names, before any long work: the starting model, the vocabulary and the corpus."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Iterator

from bertjax.data.corpus import sources
from bertjax.errors import Outage, UserError
from bertjax.interop import hub, huggingface, loader
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.model.config import ModelConfig
from bertjax.model.parameters import Params
from bertjax.pretraining.continuing import suited_to
from bertjax.pretraining.settings import Settings
from bertjax.system import files
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.wordpiece import learner
from bertjax.training.workdir import Workdir

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    settings: Settings
    workdir: Workdir
    start: Bundle | None  # The model that `init` names.
    tokenizer: Tokenizer | None  # None if it is still to be learned.
    model: ModelConfig

    @property
    def store(self) -> files.Path:
        return files.path(self.settings.data.store or self.workdir.path / "store")

    @functools.cached_property
    def sources(self) -> list[sources.Source]:
        """Opened last, so that a mistake in the config is reported before TFDS or a bucket is reached."""
        data = self.settings.data
        for key, folder in (("--workdir", self.workdir.path), ("data.store", self.store)):
            if any(files.absolute(name) == files.absolute(folder) for name in sources.names(data.corpus)):
                raise UserError(f"{key} is the corpus's own folder, {folder}. Give it a folder of its own.")
        return sources.open_sources(data.corpus, data.reading)

    def holds_records(self) -> bool:
        return not self.settings.data.corpus.startswith("tfds:") and self.sources[0].holds_records()

    def continuing(self, model: Bundle) -> Bundle:
        """A model of this run, with what it inherits from `init` besides its weights, such as its family."""
        if self.start is None:
            return model
        return dataclasses.replace(
            self.start, config=model.config, tokenizer=model.tokenizer, params=model.params, task=None
        )

    def start_params(self) -> Params | None:
        if self.start is None:
            return None
        return self.start.params or _load_model(self.settings, self.settings.init, weights=True).params

    def start_fingerprint(self) -> str:
        if self.start is None:
            return ""
        if self.start.params:
            return parameters.checksum(self.start.params)
        return (self.workdir.stored_config() or {})["fingerprints"]["init"]


def open_inputs(settings: Settings, workdir: Workdir, weights: bool) -> Inputs:
    """With `weights`, those of `init` are loaded too, unless the run has already started from them.

    Go on with the result's settings, which may have been suited to `init`.
    """
    data = settings.data
    start, tokenizer = None, None
    if settings.init:
        if _was_fetched_before(workdir, settings.init, "init"):
            start = _load_model(settings, workdir.blueprint, weights=False)
        else:
            start = _load_model(settings, settings.init, weights)
        settings = suited_to(settings, start)
        tokenizer = start.tokenizer
        _check_vocabulary_of_init(settings, tokenizer)
    elif data.vocab:
        is_kept = _was_fetched_before(workdir, data.vocab, "data", "vocab")
        tokenizer = _load_tokenizer(settings, workdir.blueprint if is_kept else data.vocab)
    if tokenizer:
        tokenizer = workdir.tokenizer_as_begun(tokenizer)
    model = resolve_model(settings, start.config if start else None, len(tokenizer) if tokenizer else None)
    inputs = Inputs(settings, workdir, start, tokenizer, model)
    if tokenizer is None and inputs.holds_records():
        raise UserError("TFRecords hold only ids. Give the vocabulary that they were made with, in data.vocab.")
    return inputs


def resolve_model(settings: Settings, init: ModelConfig | None, pieces: int | None) -> ModelConfig:
    """The model's shape, from `init`, `bert_config` or `model.*`, with room for a vocabulary of `pieces`."""
    model_keys = settings.model_keys
    if init:
        model = model_keys.applied_to(init, "init")
    elif settings.bert_config:
        model = model_keys.applied_to(loader.read_config(settings.bert_config), "bert_config")
    elif "vocab_size" in model_keys.values:
        model = model_keys.new_model()
    else:
        model = dataclasses.replace(model_keys.new_model(), vocab_size=pieces or settings.data.vocab_size)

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


def _check_vocabulary_of_init(settings: Settings, own: Tokenizer) -> None:
    data = settings.data
    if not data.vocab:
        return
    if not data.user_chose_vocab:
        log.info("init brings its own vocabulary, in place of the shipped config's, %s.", data.vocab)
    elif _load_tokenizer(settings, data.vocab).pieces != own.pieces:
        raise UserError(
            f"data.vocab={data.vocab} differs from the vocabulary of init={settings.init}, whose ids the weights need. "
            "Leave that key empty, or grow that model's vocabulary with `bertjax vocab --extend`."
        )


def _was_fetched_before(workdir: Workdir, name: str, *key: str) -> bool:
    """Whether an earlier start got this same name from Hugging Face. A restart then needs only the blueprint."""
    if not hub.is_name(name) or os.path.exists(name) or not (workdir.blueprint / huggingface.CONFIG).exists():
        return False
    stored = workdir.stored_config()
    if stored is None or not workdir.checkpoints.exists():
        return False
    return functools.reduce(dict.__getitem__, key, stored) == name


def _load_model(settings: Settings, model: files.PathLike, weights: bool) -> Bundle:
    with _retrying_later():
        return loader.load(model, weights=weights, **dataclasses.asdict(settings.data.casing))


def _load_tokenizer(settings: Settings, source: files.PathLike) -> Tokenizer:
    with _retrying_later():
        return loader.load_tokenizer(source, **dataclasses.asdict(settings.data.casing))


@contextlib.contextmanager
def _retrying_later() -> Iterator[None]:
    try:
        yield
    except hub.Unreachable as error:
        raise Outage(f"{error}.") from error
