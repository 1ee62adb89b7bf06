"""Probes: quick evidence of what a pre-trained model has learned, from a file and with no fine-tuning.

`evaluate` scores one on a saved model, and a run scores those of its key `probes` at each evaluation.
"""

import logging
from collections.abc import Sequence

from bertjax.data.corpus import sources
from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.probing import bits, linear, minimal_pairs
from bertjax.probing.probe import Probe
from bertjax.system import files

_CHARACTERS = 200_000  # The most that a run scores of a corpus.

log = logging.getLogger(__name__)


def open_probes(paths: Sequence[str]) -> dict[str, Probe]:
    """Reads each file or folder as the kind of probe that it holds. Returns them by name."""
    probes: dict[str, Probe] = {}
    for path in paths:
        name = name_of(path)
        if name in probes:
            raise UserError(f"Two of the probes are called {name!r}, so their scores would be mixed up. Rename one.")
        if not files.path(path).exists():
            raise UserError(f"probes names {path}, which does not exist.")
        try:
            probes[name] = _open(path)
        except UserError as error:
            aside = " No data.* key applies to a probe, so change the file instead." if "data." in str(error) else ""
            raise UserError(f"The probe {path} cannot be read. {error}{aside}") from error
        log.info("The probe %s is %s.", name, probes[name].describe())
    return probes


def name_of(path: str) -> str:
    """Returns a file's or folder's name without its suffixes."""
    name = files.absolute(path).name
    return name.partition(".")[0] or name


def _open(path: str) -> Probe:
    data = ReadOptions(path=path)
    if minimal_pairs.is_in(data):
        return minimal_pairs.read(data)
    if linear.is_in(data):
        return linear.read(data)
    passages, _ = bits.read_passages(path, sources.Reading(), _CHARACTERS)
    return bits.BitsPerByte(passages)
