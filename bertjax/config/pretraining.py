"""Checks a pre-training config, and turns it into `Settings`."""

import copy
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

from ml_collections import ConfigDict

from bertjax import objectives
from bertjax.config import begun, common, keys
from bertjax.config.defaults import pretraining_defaults
from bertjax.data.corpus import sources
from bertjax.data.sampling import examples
from bertjax.data.sampling.masking import Masking
from bertjax.data.sampling.recipe import RowRecipe
from bertjax.errors import UserError
from bertjax.pretraining.recipe import Average, DataSettings, PhaseSettings, Settings
from bertjax.system import files
from bertjax.text import kinds
from bertjax.text.tokenizer_kind import Casing
from bertjax.training.optimizer import Schedule

# For a length that cannot follow the corpus: in `plan`, which opens none, and with TFRecords.
_STAND_INS = {"steps": 10_000, "batch_size": 32, "learning_rate": 2e-5}


def check(config: ConfigDict, workdir: files.PathLike | None = None) -> Settings:
    """Refuses all that is wrong whatever the model and the corpus turn out to be.

    If a run has begun in `workdir`, the keys that the user did not set have that run's values.
    """
    if "phases" not in config:
        raise UserError("This is a fine-tuning config. Run it with `bertjax finetune`.")
    if workdir is not None:
        config = begun.for_pretraining(config, workdir)
    recheck = functools.partial(_checked_with, config)
    stand_ins = _stand_ins(config)
    config = _with_values(config, stand_ins)
    run = common.run_settings(config)
    if not config.phases or not all(phase.share > 0 for phase in config.phases):
        raise UserError("A run needs at least one phase, and each phase a share above 0.")
    objective = objectives.named(config.objective)
    if missing := [key for key in objective.keys if key not in config]:
        raise UserError(f"objective={config.objective} reads the key {missing[0]}, which this config does not have.")
    _refuse_keys_of_other_objectives(config)
    return Settings(
        run=run,
        data=_data(config),
        init=config.init,
        bert_config=config.bert_config,
        resume_from=config.resume_from,
        model_keys=common.model_keys(config),
        objective=objective,
        objective_options={key: keys.as_dict(config[key]) for key in objective.keys},
        steps=config.steps,
        batch_size=config.batch_size,
        phases=tuple(_phase(config, index) for index in range(len(config.phases))),
        schedule_per_phase=config.schedule_per_phase,
        as_written=begun.to_store(config),
        recheck=recheck,
        unset=frozenset(stand_ins),
        keep_best=config.keep_best,
        probes=tuple(map(str, config.probes)),
        average=Average(**config.average.to_dict()),
        has_begun=config.has_begun,
        wire_heads=_wires_heads(config),
        chosen_by_user=frozenset(keys.chosen_by_user(config)),
    )


def _stand_ins(config: ConfigDict) -> dict[str, Any]:
    """Returns a value for each key that needs one, and that the config leaves unset."""
    defaults = {key.dotted: key.value for key in keys.all_keys(pretraining_defaults())} | _STAND_INS
    unset = [key.dotted for key in keys.all_keys(config) if key.value is None]
    return {name: defaults[name] for name in unset if defaults.get(name) is not None}


def _with_values(config: ConfigDict, values: Mapping[str, Any]) -> ConfigDict:
    """Returns a copy with these values, which do not count as the user's."""
    changed = copy.deepcopy(config)
    for key in keys.all_keys(changed):
        if key.dotted in values:
            key.section[key.name] = values[key.dotted]
    return keys.mark_as_shipped(changed, except_for=keys.chosen_by_user(config) - values.keys())


def _checked_with(config: ConfigDict, values: Mapping[str, Any]) -> Settings:
    return check(_with_values(config, values))


def _refuse_keys_of_other_objectives(config: ConfigDict) -> None:
    chosen = {dotted.partition(".")[0] for dotted in keys.chosen_by_user(config)}
    for name, other in objectives.OBJECTIVES.items():
        for key in chosen.intersection(other.keys).difference(objectives.named(config.objective).keys):
            raise UserError(f"{key} is a key of objective={name}, and this run has objective={config.objective}.")


def _wires_heads(config: ConfigDict) -> bool:
    """A shipped config's wish gives way to a model that the run starts from."""
    models = {"init": config.init, "teacher": config.teacher, "generator.init": config.generator.init}
    given = [key for key, model in models.items() if model]
    if config.wire_heads and given and "wire_heads" in keys.chosen_by_user(config):
        raise UserError(f"wire_heads=True is for a run from random weights alone, and this one has {given[0]}.")
    return config.wire_heads and not given


def _data(config: ConfigDict) -> DataSettings:
    data = config.data
    _check_weights(config, "data.weights", data.weights)
    if data.examples not in examples.KINDS:
        raise UserError(f"data.examples={data.examples!r} is not one of {', '.join(examples.KINDS)}.")
    if data.short_seq_prob > 1 or data.held_out > 0.5:
        raise UserError(
            f"data.short_seq_prob={data.short_seq_prob} may be up to 1, and data.held_out={data.held_out} up to 0.5."
        )
    kinds.named(data.tokenizer)
    chosen = keys.chosen_by_user(config)
    if "data.tokenizer" in chosen and (config.init or data.vocab):
        given = f"init={config.init}" if config.init else f"data.vocab={data.vocab}"
        raise UserError(
            f"data.tokenizer={data.tokenizer} is the kind of vocabulary to learn, but {given} brings one. Leave one of "
            "the two keys unset; `--config.data.vocab=` empties that one."
        )
    return DataSettings(
        corpus=data.corpus,
        reading=sources.Reading(data.layout, data.encoding, data.text_key),
        selection=sources.Selection.ALL if data.all_files else sources.Selection.TRAINING,
        store=data.store,
        vocab=data.vocab,
        user_chose_vocab="data.vocab" in chosen,
        vocab_size=data.vocab_size,
        tokenizer_kind=data.tokenizer,
        casing=Casing(data.lowercase, data.strip_accents),
        held_out=data.held_out,
        score_repeats=data.score_repeats,
        eval_rows=data.eval_rows,
        shuffle=data.shuffle,
        parallel=data.parallel,
    )


def _check_weights(config: ConfigDict, key: str, weights: Sequence[Any]) -> None:
    count = len(sources.required_names(config.data.corpus))
    are_shares = all(isinstance(weight, int | float) and 0 <= weight < math.inf for weight in weights)
    if weights and not (are_shares and len(weights) == count):
        raise UserError(f"{key}={weights} needs a number, 0 or more, for each of {count} sources.")
    if weights and not any(weights):
        raise UserError(f"{key} gives no weight to any source.")


def _phase(config: ConfigDict, index: int) -> PhaseSettings:
    phase = config.phases[index]
    if phase.warmup is not None and not config.schedule_per_phase:
        raise UserError(f"phases.{index}.warmup needs schedule_per_phase=True; otherwise one schedule spans the run.")
    warmup = config.warmup if phase.warmup is None else phase.warmup
    masking = config.masking.to_dict()
    if phase.mask_rate is not None:
        if phase.causal and f"phases.{index}.mask_rate" in keys.chosen_by_user(config):
            raise UserError(f"phases.{index} reads left to right and masks nothing. Leave its mask_rate unset.")
        masking |= {"rate": phase.mask_rate, "final_rate": 0.0}
    _check_weights(config, f"phases.{index}.weights", phase.weights or ())
    return PhaseSettings(
        share=phase.share,
        batch_size=max(round(config.batch_size * phase.batch_scale), 1),
        peak_rate=config.learning_rate * phase.rate_scale,
        schedule=Schedule(warmup, config.decay, config.cooldown),
        rows=RowRecipe(
            length=phase.length,
            masking=Masking(**masking),
            examples=config.data.examples,
            short_seq_prob=config.data.short_seq_prob,
            pack=config.data.pack,
            next_sentence=config.next_sentence,
        ),
        rope_theta=phase.rope_theta,
        causal=bool(phase.causal),
        weights=tuple(phase.weights or config.data.weights),
    )
