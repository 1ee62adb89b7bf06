"""The recipe of a run that continues a model: what follows from the model's family, and what from the corpus's size.

A key that the user chose is never changed. Each function returns settings in which the keys that it worked out have
their values, so that the run stores them like any others.
"""

import logging
import math
import statistics
from collections.abc import Collection, Mapping
from typing import Any

from bertjax.data.sampling.examples import LABELLED_KINDS, PAIR_KINDS
from bertjax.errors import UserError
from bertjax.interop import hub, replace_vocab
from bertjax.interop.bundle import Bundle
from bertjax.objectives.replaced_tokens import GENERATOR
from bertjax.pretraining.recipe import Settings
from bertjax.system import files
from bertjax.training import stored

DISCRIMINATOR_FAMILIES = ("electra", "deberta-v2")  # A model of these without a masked-LM head is a discriminator.

# How each family was trained, where that is not as BERT was. These fill the keys that a config leaves unset.
_ADAMW = {"optimizer.name": "adamw", "optimizer.beta2": 0.98}
_FAMILY_KEYS: dict[str, dict[str, Any]] = {
    "roberta": _ADAMW,
    "xlm-roberta": _ADAMW,
    "camembert": _ADAMW,
    "distilbert": _ADAMW,
    "mpnet": _ADAMW,
    "modernbert": _ADAMW | {"masking.rate": 0.3},
    "gte": _ADAMW | {"masking.rate": 0.3},
    "nomic_bert": _ADAMW | {"masking.rate": 0.3},
    "eurobert": _ADAMW,
    "albert": {"masking.whole_word": True, "masking.ngram": 3},
    "electra": {"masking.mask": 0.85, "masking.random": 0.0, "masking.keep": 0.15},
    "deberta-v2": _ADAMW | {"masking.mask": 1.0, "masking.random": 0.0, "masking.keep": 0.0},
}
_MASK_SHARES = {"masking.mask", "masking.random", "masking.keep"}  # They add up to 1, so all are set or none.
_PAIRS_OF_FAMILY = {"bert": "pairs", "bertjax": "pairs", "albert": "order", "electra": "segments"}

# Peak rates for a batch of `_USUAL_BATCH` rows. BERT's is the one that its README suggests.
_USUAL_RATE, _USUAL_BATCH = 2e-5, 32
_FAMILY_RATES = {"roberta": 4e-5, "xlm-roberta": 4e-5, "camembert": 4e-5}
_LARGE_WIDTH = 1024  # A model this wide gets half the rate.

# After `vocab --replace` a model has far more to learn. The rate was chosen on BERT-Tiny, whose width is 128, and falls
# with the width, to 5e-4 at Base. ModernBERT's adaptations to other languages used from 2e-4 to 5e-4 there.
_NEW_VOCABULARY_KEYS = {"optimizer.name": "muon", "optimizer.beta2": 0.98}
_NO_DROPOUT = {"model.hidden_dropout_prob": 0.0, "model.attention_probs_dropout_prob": 0.0}
_NEW_VOCABULARY_RATE, _ITS_WIDTH = 3e-3, 128

_EPOCHS = 3
_SMALLEST_BATCH, _LARGEST_BATCH = 8, 256
_ENOUGH_STEPS = 1000  # The batch grows only while the run keeps this many.
_LONG_RUN = 10_000  # Steps. A run that would take more makes fewer epochs, but at least one.

log = logging.getLogger(__name__)


def with_recipe_of(
    settings: Settings, start: Bundle, key: str = "init", parts: Collection[str] | None = None
) -> Settings:
    """Returns the settings with the objective, examples, masks and optimizer that `start` was trained with.

    `key` is the one that names `start`. `parts` are the top-level names of its parameters, if those are known.
    """
    if settings.has_begun:
        return settings
    values = _objective_keys(settings, start, parts) if parts else {}
    objective = values.get("objective", settings.as_written["objective"])
    # An ALBERT may lack the output layer of its pair task. That is small, and soon learned again.
    has_pair_head = not parts or "next_sentence" in parts or start.family == "albert"
    values |= _example_keys(settings, start, has_pair_task=objective == "masked_lm" and has_pair_head)
    own = {name: value for name, value in _FAMILY_KEYS.get(start.family or "", {}).items() if name in settings.unset}
    if not settings.unset >= _MASK_SHARES:
        own = {name: value for name, value in own.items() if name not in _MASK_SHARES}
    if key == "init" and replace_vocab.is_untrained(start):
        faster = {name: value for name, value in _NEW_VOCABULARY_KEYS.items() if name in settings.unset}
        if "learning_rate" in settings.unset or faster:  # Only continue.py leaves those to the run.
            faster |= {name: value for name, value in _NO_DROPOUT.items() if name not in settings.chosen_by_user}
        own = {name: value for name, value in own.items() if name not in faster}
        settings = _with_logged(settings, faster, "For init's new vocabulary")
    return _with_logged(settings, values | own, f"As {key} was trained")


def sized_for(settings: Settings, start: Bundle, tokens: float | None, devices: int = 1) -> Settings:
    """Returns the settings with those of `batch_size`, `steps` and `learning_rate` that are unset worked out.

    `tokens` is the corpus's size, or None where that is not known.
    """
    if tokens is not None:
        reason = f"For a corpus of about {tokens:,.0f} tokens"
        if "batch_size" in settings.unset:
            settings = _with_logged(settings, _batch_keys(settings, tokens, devices), reason)
        if "steps" in settings.unset:
            settings = _with_logged(settings, {"steps": _steps(settings, tokens)}, reason)
    if "learning_rate" not in settings.unset:
        return settings
    if replace_vocab.is_untrained(start):
        rate = _NEW_VOCABULARY_RATE * min(_ITS_WIDTH / start.config.hidden_size, 1)
        rate *= min(math.sqrt(settings.batch_size / _USUAL_BATCH), 1)
        return _with_logged(settings, {"learning_rate": float(f"{rate:.2g}")}, "For init's new vocabulary and width")
    rate = _FAMILY_RATES.get(start.family or "", _USUAL_RATE) * math.sqrt(settings.batch_size / _USUAL_BATCH)
    if start.config.hidden_size >= _LARGE_WIDTH:
        rate /= 2
    reason = f"For init's family and width, and {settings.batch_size} rows a step"
    return _with_logged(settings, {"learning_rate": float(f"{rate:.2g}")}, reason)


def _batch_keys(settings: Settings, tokens: float, devices: int) -> dict[str, Any]:
    """Returns `batch_size`, and fewer rows for the phases with longer ones, so that a step's memory stays level."""
    first_length = settings.phases[0].rows.length
    batch_size = _SMALLEST_BATCH
    while batch_size < _LARGEST_BATCH and _EPOCHS * tokens / (2 * batch_size * first_length) >= _ENOUGH_STEPS:
        batch_size *= 2
    multiple = devices * (settings.run.accumulation or 1)
    batch_size = math.ceil(batch_size / multiple) * multiple

    values: dict[str, Any] = {"batch_size": batch_size}
    for index, phase in enumerate(settings.phases):
        key = f"phases.{index}.batch_scale"
        if phase.rows.length > first_length and key not in settings.chosen_by_user:
            rows = math.ceil(batch_size * first_length / phase.rows.length / multiple) * multiple
            values[key] = rows / batch_size
    return values


def _steps(settings: Settings, tokens: float) -> int:
    phases = settings.phases
    shares = [phase.share for phase in phases]
    epoch_steps = tokens / statistics.fmean([phase.batch_size * phase.rows.length for phase in phases], shares)
    return math.ceil(max(min(_EPOCHS * epoch_steps, _LONG_RUN), epoch_steps, len(phases)))


def _example_keys(settings: Settings, start: Bundle, has_pair_task: bool) -> dict[str, Any]:
    """A shipped config's pairs give way to the family's own kind, or to documents if it never saw any."""
    written, chosen = settings.as_written, settings.chosen_by_user
    examples, next_sentence = written["data"]["examples"], written["next_sentence"]
    if next_sentence and "next_sentence" in chosen:
        return {}
    own_pairs = _PAIRS_OF_FAMILY.get(start.family or "") if start.config.type_vocab_size > 1 else None
    if start.config.causal:
        own_pairs = None
    if "data.examples" not in chosen and examples in PAIR_KINDS:
        if own_pairs is None:
            examples = "documents"
        elif examples == "pairs":
            examples = own_pairs if has_pair_task and next_sentence else "segments"
    values = {"data.examples": examples, "next_sentence": next_sentence and examples in LABELLED_KINDS}
    before = {"data.examples": written["data"]["examples"], "next_sentence": next_sentence}
    return {name: value for name, value in values.items() if value != before[name]}


def _objective_keys(settings: Settings, start: Bundle, parts: Collection[str]) -> dict[str, Any]:
    """A discriminator goes on with replaced tokens, and with the generator that it was trained with."""
    is_discriminator = "discriminator" in parts or start.family in DISCRIMINATOR_FAMILIES
    if not is_discriminator or "masked_lm" in parts:
        return {}
    written, chosen = settings.as_written, settings.chosen_by_user
    values: dict[str, Any] = {}
    if written["objective"] == "masked_lm" and "objective" not in chosen:
        values["objective"] = "replaced_tokens"
    elif written["objective"] != "replaced_tokens":
        return {}
    if start.family == "deberta-v2" and "generator.sharing" not in chosen:
        values["generator.sharing"] = "disentangled"
    if not chosen & {"generator.init", "generator.width", "generator.depth"}:
        values["generator.init"] = _generator_of(settings.init)
    return values


def _generator_of(model: str) -> str:
    """Returns the generator in a discriminator's workdir, or the one that is named like it, as ELECTRA's are."""
    path, step = stored.parse_step_name(model)
    namesake = model.rstrip("/").removesuffix("discriminator") + "generator"
    if model.rstrip("/").endswith("discriminator") and not path.exists() and hub.is_name(model):
        return namesake
    candidates = [path / GENERATOR, files.path(namesake), *([path.parent / GENERATOR] if path.name == "model" else [])]
    if step is None and (found := next((folder for folder in candidates if folder.exists()), None)):
        return str(found)
    raise UserError(
        f"init={model} was trained to spot replaced tokens, and no generator was found beside it. Name that with "
        "--config.objective=replaced_tokens --config.generator.init=MODEL, where an empty name starts a new one, which "
        "takes a long run to become useful. Or train a new masked-LM head on it, with --config.objective=masked_lm."
    )


def _with_logged(settings: Settings, values: Mapping[str, Any], reason: str) -> Settings:
    if not values:
        return settings
    log.info("%s: %s.", reason, ", ".join(f"{name}={value}" for name, value in values.items()))
    return settings.with_keys(values)
