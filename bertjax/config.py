"""Config keys and their defaults; config files; and --config.KEY=VALUE flags. docs/config.md explains each key."""

import dataclasses
import difflib
import math
import pathlib
import re
import runpy
import traceback
from collections.abc import Iterator, Mapping
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bertjax.errors import UserError
from bertjax.model.config import ModelConfig

_PACKAGE = pathlib.Path(__file__).parent
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_MAY_BE_NEGATIVE = ("mesh.", "threshold")
_AT_LEAST_ONE = ("steps", "batch_size", "log_every", "keep_checkpoints", "max_length", "data.eval_rows")
# Not part of a model's shape, so a run may change them in a model that it starts from.
_ADJUSTABLE = ("hidden_dropout_prob", "attention_probs_dropout_prob", "initializer_range")


def common_defaults() -> ConfigDict:
    """The keys that pre-training and fine-tuning share. Add to it, then `lock()` it."""
    return ConfigDict(
        {
            "seed": 0,
            "init": "",
            "batch_size": 256,
            "learning_rate": 1e-4,
            "warmup": 0.01,
            "decay": "linear",
            "cooldown": 0.2,
            "optimizer": {
                "name": "bert_adam",
                "beta1": 0.9,
                "beta2": 0.999,
                "epsilon": 1e-6,
                "weight_decay": 0.01,
                "clip_norm": 1.0,
            },
            # An unset key comes from `init`, or else from ModelConfig.
            "model": {field.name: placeholder(field.type) for field in dataclasses.fields(ModelConfig)},
            "data": {
                "lowercase": placeholder(bool),
                "strip_accents": placeholder(bool),
                "encoding": "utf-8",
                "pack": True,
            },
            "mesh": {"data": -1, "fsdp": 1, "model": 1},
            "accumulation": 0,
            "remat": False,
            "precision": "auto",
            "attention": "auto",
            "log_every": 100,
            "eval_every": 10_000,
            "checkpoint_every": 10_000,
            "checkpoint_minutes": 15.0,
            "keep_checkpoints": 3,
            "keep_every": 0,
            "hang_minutes": 30.0,
            "profile_steps": 0,
            "flags": (),  # The keys that were set on the command line.
        }
    )


def pretraining_defaults() -> ConfigDict:
    """The paper's recipe for BERT-Base, without a corpus."""
    config = common_defaults()
    config.update(
        steps=1_000_000,
        phases=(phase(128, share=0.9), phase(512, share=0.1)),
        schedule_per_phase=False,
        next_sentence=True,
        bert_config="",
        masking=ConfigDict({"rate": 0.15, "mask": 0.8, "random": 0.1, "keep": 0.1, "whole_word": False}),
    )
    config.data.update(
        corpus="",
        layout="auto",
        text_key="text",
        weights=(),
        vocab="",
        vocab_size=30522,
        store="",
        examples="pairs",
        short_seq_prob=0.1,
        held_out=0.01,
        eval_rows=2048,
        shuffle=True,
        parallel=True,
    )
    return config.lock()


def phase(length: int, share: float = 1.0, **settings: Any) -> ConfigDict:
    """A share of the run's steps at one length. The unset keys fall back on the run's."""
    config = ConfigDict({"length": length, "share": float(share), "batch_scale": 1.0, "rate_scale": 1.0})
    config.update({key: placeholder(float) for key in ("warmup", "mask_rate", "rope_theta")})
    config.lock().update(settings)
    return config


def stock(name: str) -> ConfigDict:
    """A shipped config to build on, such as `stock("base.py")`."""
    file, _, argument = name.partition(":")
    return _run_file(_stock_folder() / file, argument)


def load(name: str, overrides: Mapping[str, str] | None = None) -> ConfigDict:
    """Runs the config file `name`, or `FILE:ARGUMENT`, and applies flags given as {KEY: VALUE}."""
    file, argument = re.fullmatch(r"(.*?)(?:(?<=\.py):(.*))?", name, re.DOTALL).groups("")  # type: ignore[union-attr]
    path = pathlib.Path(file).expanduser()
    if not path.is_file() and path.parts[:1] == ("configs",):
        path = _stock_folder().joinpath(*path.parts[1:])
    if not path.is_file():
        shipped = ", ".join(f"configs/{found.name}" for found in sorted(_stock_folder().glob("*.py")))
        raise UserError(f"The config file {file} does not exist. The shipped ones include {shipped}.")
    if path.suffix != ".py":
        raise UserError(f"{file} is not a Python config file. A bert_config.json goes in --config.bert_config=FILE.")
    try:
        config = _run_file(path, argument)
    except UserError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{file}, line {lines[-1]}" if lines else file
        raise UserError(f"{where}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    for key, text in (overrides or {}).items():
        _override(config, re.sub(r"\[(\d+)\]", r".\1", key), text)
    config.flags = tuple(overrides or ())
    _check_numbers(config)
    return config


def as_dict(config: Any) -> Any:
    """Plain dicts and lists, as JSON would give them back."""
    if isinstance(config, ConfigDict | dict):
        return {key: as_dict(value) for key, value in config.items() if key != "flags"}
    return [as_dict(item) for item in config] if isinstance(config, list | tuple) else config


def model_config(config: ConfigDict, given: ModelConfig | None = None, source: str = "init") -> ModelConfig:
    """The model that `config.model` describes. A `given` model brings its own shape, which no flag may contradict."""
    chosen = {key: value for key, value in config.model.items() if value is not None}
    if given is None:
        return ModelConfig(**chosen)
    for key, value in chosen.items():
        if key not in _ADJUSTABLE and f"model.{key}" in config.flags and value != getattr(given, key):
            advice = " To grow a vocabulary, use `bertjax vocab --extend`." * (key == "vocab_size")
            raise UserError(
                f"model.{key}={value} contradicts {source}, which has {key}={getattr(given, key)} and brings its own "
                f"shape. Drop the flag.{advice}"
            )
    return dataclasses.replace(given, **{key: chosen[key] for key in _ADJUSTABLE if key in chosen})


def _stock_folder() -> pathlib.Path:
    in_wheel = _PACKAGE / "stock_configs"
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parent / "configs"


def _run_file(path: pathlib.Path, argument: str) -> ConfigDict:
    get_config = runpy.run_path(str(path)).get("get_config")
    config = get_config and get_config(*[argument] * bool(argument))
    if not isinstance(config, ConfigDict) or "flags" not in config:
        raise UserError(f'{path} must define get_config(), which returns a config such as stock("base.py").')
    return config


def _leaves(config: ConfigDict, prefix: str = "") -> Iterator[tuple[str, ConfigDict, str]]:
    """Yields (dotted key, the ConfigDict that holds it, its name there)."""
    for name, value in config.items():
        if isinstance(value, ConfigDict):
            yield from _leaves(value, f"{prefix}{name}.")
        elif isinstance(value, list | tuple) and value and isinstance(value[0], ConfigDict):
            for index, item in enumerate(value):
                yield from _leaves(item, f"{prefix}{name}.{index}.")
        elif name != "flags":
            yield prefix + name, config, name


def _override(config: ConfigDict, key: str, text: str) -> None:
    leaves = {dotted: (holder, name) for dotted, holder, name in _leaves(config)}
    if key not in leaves:
        close = [known for known in leaves if known.startswith(f"{key}.") or known.endswith(f".{key}")]
        close = close[:4] or difflib.get_close_matches(key, leaves, n=2)
        advice = f"Did you mean {' or '.join(close)}?" if close else "docs/config.md lists the keys."
        raise UserError(f"--config.{key} is not a key of this config. {advice}")
    holder, name = leaves[key]
    kind = holder.get_type(name)
    try:
        holder[name] = _parse(text, kind)
    except (ValueError, KeyError, OverflowError):
        wanted = {bool: "True or False", int: "a whole number", float: "a number"}[kind]
        raise UserError(f"--config.{key}={text} is not {wanted}.") from None


def _parse(text: str, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[text.strip().lower()]
    if kind is int:
        if not float(text).is_integer():  # 1e6 is a whole number too.
            raise ValueError(text)
        return int(float(text))
    if kind in (tuple, list):
        return kind(_parse_item(item.strip()) for item in text.strip("()[] ").split(",") if item.strip())
    return kind(text)


def _parse_item(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text.strip("'\"")


def _check_numbers(config: ConfigDict) -> None:
    for key, holder, name in _leaves(config):
        value = holder[name]
        if isinstance(value, int | float) and not any(part in key for part in _MAY_BE_NEGATIVE):
            least = int(key in _AT_LEAST_ONE)
            if not (math.isfinite(value) and value >= least):
                raise UserError(f"{key}={value} must be a finite number, {least} or more.")
    if config.seed >= 2**32:
        raise UserError(f"seed={config.seed} must be below 2^32.")
    if config.precision not in ("auto", "float32", "bfloat16"):
        raise UserError(f"precision={config.precision!r} is not one of auto, float32, bfloat16.")
