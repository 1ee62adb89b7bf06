"""Opens what a config names, before any long work: the starting model, any teacher, the vocabulary and the corpus."""

import contextlib
import dataclasses
import functools
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from bertjax.data.corpus import sources
from bertjax.errors import Outage, UserError
from bertjax.interop import hub, huggingface, loader, starting_model
from bertjax.interop.bundle import Bundle, History
from bertjax.model import parameters
from bertjax.model.config import ModelConfig
from bertjax.model.parameters import Params
from bertjax.objectives.base import Companion
from bertjax.objectives.distillation import TEACHER, default_teacher_layer
from bertjax.pretraining import continuing, suitability
from bertjax.pretraining.recipe import Settings
from bertjax.system import files
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.wordpiece import learner
from bertjax.training.workdir import Workdir, flatten

Opened = TypeVar("Opened")

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    settings: Settings
    workdir: Workdir
    start: Bundle | None  # The model that `init` names.
    tokenizer: Tokenizer | None  # None if it is still to be learned.
    model: ModelConfig
    # By the corpus's name. Copies of this object share it, so that a corpus is listed once.
    _opened: dict[str, list[sources.Source]] = dataclasses.field(default_factory=dict, repr=False, compare=False)

    @property
    def store(self) -> files.Path:
        return files.path(self.settings.data.store or self.workdir.path / "store")

    @property
    def sources(self) -> list[sources.Source]:
        """Opens the corpus. That comes last, so that a bad config is reported before a bucket is reached."""
        data = self.settings.data
        for key, folder in (("--workdir", self.workdir.path), ("data.store", self.store)):
            if any(files.absolute(name) == files.absolute(folder) for name in sources.names(data.corpus)):
                raise UserError(f"{key} is the corpus's own folder, {folder}. Give it a folder of its own.")
        if data.corpus not in self._opened:
            self._opened[data.corpus] = sources.open_sources(data.corpus, data.reading, data.selection)
        if any(len(self._opened[data.corpus]) < len(phase.weights) for phase in self.settings.phases):
            raise UserError(
                "One of the corpus's sources has only copies of another's files, so it cannot have a share of its own. "
                "Name each once, and give it the sum of their data.weights."
            )
        return self._opened[data.corpus]

    @property
    def teacher(self) -> Companion | None:
        return self.settings.companions.get(TEACHER)

    @property
    def history(self) -> History:
        """Returns where the weights came from before this run. A student's come from its teacher, copied or not."""
        if self.start:
            return self.start.history
        if self.teacher:
            return dataclasses.replace(self.teacher.history, from_scratch=False)
        return History(from_scratch=True)

    @property
    def objective_recipe(self) -> dict[str, Any]:
        """The objective's own keys for the model's card, dotted, and without those that name files."""
        settings = self.settings
        dotted: dict[str, Any] = {}
        for key, value in settings.objective_options.items():
            if isinstance(value, dict):
                dotted |= {f"{key}.{name}": inner for name, inner in value.items()}
            else:
                dotted[key] = value
        names_files = settings.objective.companion_names(settings.objective_options)
        return {key: value for key, value in dotted.items() if key not in names_files}

    def holds_records(self) -> bool:
        return not self.settings.data.corpus.startswith("tfds:") and self.sources[0].holds_records()

    def check_corpus(self) -> None:
        """Refuses a corpus that cannot be opened, before the workdir is made."""
        _ = self.sources

    def continuing(self, model: Bundle) -> Bundle:
        """A model of this run, with what it inherits from `init` besides its weights, such as its family."""
        if self.start is None:
            return dataclasses.replace(model, family=self.teacher.family) if self.teacher else model
        return dataclasses.replace(
            self.start, config=model.config, tokenizer=model.tokenizer, params=model.params, task=None
        )

    def start_params(self) -> Params | None:
        if self.start is None:
            return None
        return self.start.params or _load_params(self.settings, self.settings.init)

    def start_fingerprint(self) -> str:
        if self.start is None:
            return ""
        if self.start.params:
            return parameters.checksum(self.start.params)
        return (self.workdir.stored_config() or {})["fingerprints"]["init"]


def open_inputs(settings: Settings, workdir: Workdir, weights: bool) -> Inputs:
    """Opens the tokenizer and the models that a config names.

    With `weights`, those of `init` are loaded too, unless the run has already started from them.
    Go on with the result's settings, which have their `companions`, and may have been suited to `init`.
    """
    data = settings.data
    start, tokenizer = None, None
    if settings.init:
        start = _named_or_kept(
            workdir,
            ("init", settings.init),
            named=lambda: starting_model.load(settings.init, workdir, data.casing, weights),
            kept=lambda: _load_model(settings, workdir.blueprint, weights=False),
        )
        settings = continuing.with_recipe_of(settings, start, parts=_parts_of(start, settings))
    named = {key: _load_model(settings, name, weights=False) for key, name in _companion_names(settings).items()}
    settings = _with_companions(settings, named)
    if start:
        tokenizer = start.tokenizer
        _check_vocabulary_of("init", settings.init, tokenizer, settings)
    elif named:
        key, first = next(iter(named.items()))
        tokenizer = first.tokenizer
        _check_vocabulary_of(key, settings.companions[key].name, tokenizer, settings)
        _refuse_learning_a_vocabulary(key, settings)
    elif data.vocab:
        tokenizer = _named_or_kept(
            workdir,
            ("data.vocab", data.vocab),
            named=lambda: starting_model.load_tokenizer(data.vocab, workdir, data.casing),
            kept=lambda: _load_tokenizer(settings, workdir.blueprint),
        )
    if tokenizer:
        _check_companions_read(tokenizer, named, settings)
        tokenizer = workdir.tokenizer_as_begun(tokenizer)
    model = resolve_model(settings, start.config if start else None, len(tokenizer) if tokenizer else None)
    inputs = Inputs(settings, workdir, start, tokenizer, model)
    if tokenizer is None and inputs.holds_records():
        raise UserError("TFRecords hold only ids. Give the vocabulary that they were made with, in data.vocab.")
    return inputs


def _parts_of(start: Bundle, settings: Settings) -> list[str]:
    """Returns the names of its parts. Its weights are loaded for that alone only where they decide the objective."""
    if start.params or settings.has_begun or start.family not in continuing.DISCRIMINATOR_FAMILIES:
        return list(start.params)
    return list(_load_params(settings, settings.init))


def suited_to_corpus(inputs: Inputs, devices: int = 1) -> Inputs:
    """Refuses a vocabulary that does not suit the corpus, and works out the steps, batch and rate if they are unset.

    Such a batch splits over `devices`.
    """
    settings = inputs.settings
    if settings.has_begun:
        return inputs
    are_both_shipped = not settings.chosen_by_user & {"data.corpus", suitability.vocabulary_key(settings)}
    corpus = None
    if inputs.tokenizer and (settings.unset or not are_both_shipped) and not inputs.holds_records():
        corpus = suitability.glance_at(inputs.sources, inputs.tokenizer)
    if corpus:
        suitability.check_vocabulary(settings, corpus)
    if inputs.start:
        settings = continuing.sized_for(settings, inputs.start, corpus.tokens if corpus else None, devices)
    return dataclasses.replace(inputs, settings=settings)


def resolve_without_fetching(settings: Settings) -> tuple[Settings, ModelConfig]:
    """Returns the settings and model as `open_inputs` would, without what is not on this machine."""
    describe = functools.partial(loader.load, weights=False)
    names = _companion_names(settings)
    named = {key: bundle for key, name in names.items() if (bundle := _if_on_this_machine(name, describe))}
    settings = _with_companions(settings, named)
    start = _if_on_this_machine(settings.init, describe)
    if start:
        settings = continuing.with_recipe_of(settings, start)
    elif settings.init:
        log.warning(
            "init=%s is not on this machine, so this plan is for the shape under model.* instead.", settings.init
        )

    if "steps" in settings.unset:
        log.warning(
            f"The steps of this config follow the corpus, which a plan does not open. This one is for "
            f"{settings.steps:,} steps of {settings.batch_size} rows; `prepare` prints the run's own."
        )
    for key in names.keys() - named.keys():
        assumed = "BERT-Base's shape" if key == TEACHER else "the shape that the config's keys give"
        log.warning("%s=%s is not on this machine, so this plan assumes %s for it.", key, names[key], assumed)
    if TEACHER in names and TEACHER not in named:
        bert_base = ModelConfig(vocab_size=start.config.vocab_size) if start else ModelConfig()
        teacher = Companion(names[TEACHER], bert_base, functools.partial(_load_params, settings, names[TEACHER]))
        settings = dataclasses.replace(settings, companions={**settings.companions, TEACHER: teacher})

    tokenizer = next((bundle.tokenizer for bundle in named.values()), None)
    if not (settings.init or names):
        tokenizer = _if_on_this_machine(settings.data.vocab, loader.load_tokenizer)
    return settings, resolve_model(settings, start.config if start else None, len(tokenizer) if tokenizer else None)


def resolve_model(settings: Settings, init: ModelConfig | None, pieces: int | None) -> ModelConfig:
    """The model's shape, from `init`, `bert_config` or `model.*`, with room for a vocabulary of `pieces`.

    A student's `model.*` keys that are unset come from its teacher, except that it has half the layers. A run that
    has begun has all of those keys from its workdir.
    """
    model_keys = settings.model_keys
    if settings.has_begun:
        return model_keys.new_model()
    if init:
        model = model_keys.applied_to(init, "init")
    elif settings.bert_config:
        model = model_keys.applied_to(loader.read_config(settings.bert_config), "bert_config")
    elif TEACHER in settings.companions:
        teacher = settings.companions[TEACHER].config
        halved = dataclasses.replace(teacher, num_hidden_layers=max(teacher.num_hidden_layers // 2, 1))
        model = dataclasses.replace(halved, **model_keys.values)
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


def _companion_names(settings: Settings) -> dict[str, str]:
    names = settings.objective.companion_names(settings.objective_options)
    return {key: name for key, name in names.items() if name}


def _with_companions(settings: Settings, named: dict[str, Bundle]) -> Settings:
    """Adds the objective's other models, such as a teacher.

    `named` has the models without their weights, by the keys that name them.
    """
    names = _companion_names(settings)
    companions = {}
    for key, bundle in named.items():
        load = functools.partial(_load_params, settings, names[key])
        companions[key] = Companion(names[key], bundle.config, load, bundle.family, bundle.history)
    if TEACHER in named and not settings.init:
        settings = continuing.with_recipe_of(settings, named[TEACHER], TEACHER)
    if TEACHER in named and settings.objective_options["distill"]["teacher_layer"] is None:
        layer = default_teacher_layer(companions[TEACHER], settings.objective_options["distill"]["method"])
        settings = settings.with_keys({"distill.teacher_layer": layer})
    return dataclasses.replace(settings, companions=companions)


def _check_vocabulary_of(key: str, name: str, own: Tokenizer, settings: Settings) -> None:
    """Refuses `data.*` keys that contradict a model's tokenizer.

    `own` is the tokenizer of the model `name`, which the run takes.
    """
    data = settings.data
    if not data.vocab:
        return
    if not data.user_chose_vocab:
        log.info("%s brings its own vocabulary, in place of the shipped config's, %s.", key, data.vocab)
    elif _load_tokenizer(settings, data.vocab).pieces != own.pieces:
        other_way = "grow that model's vocabulary with `bertjax vocab --extend`"
        if key != "init":
            other_way = f"give {key} a model that has that vocabulary"
        raise UserError(
            f"data.vocab={data.vocab} differs from the vocabulary of {key}={name}, whose ids the weights need. "
            f"Leave that key empty, or {other_way}."
        )


def _refuse_learning_a_vocabulary(key: str, settings: Settings) -> None:
    for chosen in sorted(settings.chosen_by_user & {"data.tokenizer", "data.vocab_size"}):
        raise UserError(f"{chosen} describes a vocabulary to learn, but {key} brings one. Leave that key unset.")


def _check_companions_read(tokenizer: Tokenizer, named: dict[str, Bundle], settings: Settings) -> None:
    """Refuses a teacher or generator that does not read the run's token ids."""
    for key, bundle in named.items():
        if bundle.tokenizer.pieces != tokenizer.pieces:
            raise UserError(
                f"{key}={settings.companions[key].name} has another vocabulary than init={settings.init}, so the same "
                "ids would mean other pieces to it. Choose two models with one vocabulary, or leave init empty."
            )


def _if_on_this_machine(name: str, load: Callable[[str], Opened]) -> Opened | None:
    if not name or files.is_remote(name):
        return None
    try:
        return load(name)
    except hub.NotFetched:
        return None


def _named_or_kept(
    workdir: Workdir, setting: tuple[str, str], named: Callable[[], Opened], kept: Callable[[], Opened]
) -> Opened:
    """Opens the model or vocabulary that a (key, name) names, or its copy in the blueprint of a run that began with it.

    Such a run needs nothing else of it. Files that are still there are read all the same, to refuse other contents.
    """
    key, name = setting
    has_copy = workdir.has_progress() and (workdir.blueprint / huggingface.CONFIG).exists()
    began_with_it = has_copy and flatten(workdir.stored_config()).get(key) == name
    if began_with_it and hub.is_name(name) and not os.path.exists(name):
        return kept()
    try:
        with _retrying_later():
            return named()
    except UserError:
        if not began_with_it:
            raise
        return kept()


def _load_model(settings: Settings, model: files.PathLike, weights: bool) -> Bundle:
    with _retrying_later():
        return loader.load(model, weights=weights, **dataclasses.asdict(settings.data.casing))


def _load_params(settings: Settings, model: str) -> Params:
    return _load_model(settings, model, weights=True).params


def _load_tokenizer(settings: Settings, source: files.PathLike) -> Tokenizer:
    with _retrying_later():
        return loader.load_tokenizer(source, **dataclasses.asdict(settings.data.casing))


@contextlib.contextmanager
def _retrying_later() -> Iterator[None]:
    try:
        yield
    except hub.Unreachable as error:
        raise Outage(f"{error}.") from error
