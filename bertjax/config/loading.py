"""Runs a config file, and applies --config.KEY=VALUE flags to it."""

import difflib
import pathlib
import re
import runpy
import traceback
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from bertjax.config import keys
from bertjax.errors import UserError

_PACKAGE = pathlib.Path(__file__).parents[1]
_BOOLEANS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}
_TYPE_NAMES = {bool: "True or False", int: "a whole number", float: "a number"}


def stock(name: str) -> ConfigDict:
    """A shipped config to build on, such as `stock("base.py")`."""
    file, _, argument = name.partition(":")
    path = _stock_folder() / file.removeprefix("configs/")
    if not path.is_file():
        shipped = sorted(found.relative_to(_stock_folder()).as_posix() for found in _stock_folder().rglob("*.py"))
        raise UserError(f"{file} is not a shipped config. Those are {', '.join(shipped)}.")
    return _run_shipped(path, argument)


def load(name: str, overrides: Mapping[str, str] | None = None) -> ConfigDict:
    """Runs the config file `name`, or `FILE:ARGUMENT`, and applies flags given as {KEY: VALUE}."""
    file, separator, argument = name.partition(".py:")
    file += separator.removesuffix(":")
    path = _find(file)
    try:
        config = _run_file(path, argument)
    except UserError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        where = f"{file}, line {lines[-1]}" if lines else file
        raise UserError(f"{where}: {type(error).__name__}: {' '.join(str(error).split())}") from error
    _mark_values_of_namesake(config, path, argument)
    flags = {re.sub(r"\[(\d+)\]", r".\1", key): text for key, text in (overrides or {}).items()}
    for key, text in flags.items():
        _override(config, key, text)
    config.flags = tuple(flags)
    return config


def _stock_folder() -> pathlib.Path:
    in_wheel = _PACKAGE / "stock_configs"
    return in_wheel if in_wheel.is_dir() else _PACKAGE.parent / "configs"


def _find(file: str) -> pathlib.Path:
    """Returns a config's path. `configs/NAME.py` means the shipped config if there is no such file here."""
    path = pathlib.Path(file).expanduser()
    if not path.is_file() and path.parts[:1] == ("configs",):
        path = _stock_folder().joinpath(*path.parts[1:])
    if not path.is_file():
        shipped = ", ".join(f"configs/{found.name}" for found in sorted(_stock_folder().glob("*.py")))
        raise UserError(f"The config file {file} does not exist. The shipped ones include {shipped}.")
    if path.suffix != ".py":
        raise UserError(f"{file} is not a Python config file. A bert_config.json goes in --config.bert_config=FILE.")
    return path


def _run_shipped(path: pathlib.Path, argument: str) -> ConfigDict:
    config = keys.mark_as_shipped(_run_file(path, argument))
    config.shipped_name = f"{path.name}:{argument}" if argument else path.name
    return config


def _mark_values_of_namesake(config: ConfigDict, path: pathlib.Path, argument: str) -> None:
    """Marks as shipped the values that a config shares with the shipped config of its name.

    In a copy of a shipped config, only the values that differ from the original's are the user's choices.
    A clone's configs/ are such copies too, when the package is installed elsewhere.
    """
    namesake = next((file for file in _stock_folder().rglob("*.py") if file.name == path.name), None)
    if namesake is None:
        return
    try:
        original = _run_shipped(namesake, argument)
    except (TypeError, UserError):  # It takes no such argument, so only the name is the same.
        return
    keys.mark_as_shipped(config, except_for=keys.differing(config, original) & keys.chosen_by_user(config))
    config.shipped_name = original.shipped_name


def _run_file(path: pathlib.Path, argument: str) -> ConfigDict:
    get_config = runpy.run_path(str(path)).get("get_config")
    config = None
    if get_config:
        config = get_config(argument) if argument else get_config()
    if not isinstance(config, ConfigDict) or "flags" not in config:
        raise UserError(f'{path} must define get_config(), which returns a config such as stock("base.py").')
    return config


def _override(config: ConfigDict, dotted: str, text: str) -> None:
    known = {key.dotted: key for key in keys.all_keys(config)}
    if dotted not in known:
        related = [name for name in known if name.startswith(f"{dotted}.") or name.endswith(f".{dotted}")]
        close = related[:4] or difflib.get_close_matches(dotted, known, n=2)
        advice = f"Did you mean {' or '.join(close)}?" if close else "docs/config.md lists the keys."
        raise UserError(f"--config.{dotted} is not a key of this config. {advice}")
    key = known[dotted]
    kind = key.section.get_type(key.name)
    try:
        key.section[key.name] = _parse(text, kind)
    except (ValueError, KeyError, OverflowError):
        raise UserError(f"--config.{dotted}={text} is not {_TYPE_NAMES[kind]}.") from None


def _parse(text: str, kind: type) -> Any:
    if kind is bool:
        return _BOOLEANS[text.strip().lower()]
    if kind is int:
        if not float(text).is_integer():  # 1e6 is a whole number too.
            raise ValueError(text)
        return int(float(text))
    if kind in (tuple, list):
        items = [item.strip() for item in text.strip("()[] ").split(",")]
        return kind(_parse_item(item) for item in items if item)
    return kind(text)


def _parse_item(text: str) -> Any:
    for kind in (int, float):
        try:
            return kind(text)
        except ValueError:
            continue
    return text.strip("'\"")
