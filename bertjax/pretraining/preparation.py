"""What `prepare` does, and `train` does first: from a corpus to a tokenizer, a token store and a corpus report."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import NamedTuple

from bertjax.data.corpus import listing, sources, store
from bertjax.data.corpus.store_writer import Share
from bertjax.errors import UserError
from bertjax.pretraining import batches, recipe, suitability
from bertjax.pretraining.inputs import Inputs, open_inputs, suited_to_corpus
from bertjax.pretraining.recipe import Settings
from bertjax.system import files, hosts
from bertjax.text import kinds
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.tokenizer_kind import Casing
from bertjax.training.workdir import Workdir

_RULES_VERSION = 2  # Of how a vocabulary is learned. The names of version 1 leave it out.

log = logging.getLogger(__name__)


def prepare(settings: Settings, workdir: files.PathLike) -> None:
    inputs, run_recipe = _open(settings, workdir)
    fingerprints = store.fingerprints(inputs.store, inputs.sources)
    tokenizer = inputs.tokenizer or learned_tokenizer(inputs, fingerprints)
    prepared = batches.open_pipelines(inputs, fingerprints, tokenizer, run_recipe)
    batches.report(inputs, prepared, tokenizer, run_recipe)
    log.info("The token store is ready in %s.", inputs.store)


def prepare_share(settings: Settings, workdir: files.PathLike, share: Share) -> None:
    """Tokenises one share of the corpus. Shares that each learn the vocabulary all learn the same one."""
    inputs, _ = _open(settings, workdir)
    fingerprints = store.fingerprints(inputs.store, inputs.sources, share)
    tokenizer = inputs.tokenizer or learned_tokenizer(inputs, fingerprints)
    are_complete = [
        store.write_share(inputs.store, source, fingerprint, tokenizer, share)
        for source, fingerprint in zip(inputs.sources, fingerprints, strict=True)
    ]
    if all(are_complete):
        log.info("Share %s is done, and so are all the others. The token store is complete in %s.", share, inputs.store)
    else:
        log.info("Share %s is done. The token store in %s still lacks other shares.", share, inputs.store)


def learned_tokenizer(inputs: Inputs, fingerprints: Sequence[str]) -> Tokenizer:
    """Learns a vocabulary from the corpus, once, and keeps it in the store."""
    if begun := _as_begun(inputs, fingerprints):
        return begun
    data = inputs.settings.data
    size = inputs.model.vocab_size
    folder, casing = locate_vocabulary(inputs.store, fingerprints, data.tokenizer_kind, size, data.casing)
    hosts.first(lambda: _drop_if_damaged(folder))
    return kinds.learn_once(data.tokenizer_kind, folder, lambda: sources.sample_sentences(inputs.sources), size, casing)


class Location(NamedTuple):
    folder: files.Path  # It may not exist yet.
    casing: Casing  # What to ask of the vocabulary there.


def locate_vocabulary(store: files.Path, fingerprints: Sequence[str], kind: str, size: int, asked: Casing) -> Location:
    """Returns where the run's vocabulary is, or will be once it is learned.

    `fingerprints` are the corpus's. Every host must call this.
    """
    rules = [asked.lowercase, bool(asked.strip_accents), kind, _RULES_VERSION]
    own = Location(_folder(store, fingerprints, size, rules), asked)
    if kind != "wordpiece":  # The only kind that version 1 had.
        return own
    earlier = _as_in_version_1(store, fingerprints, size, asked)
    if hosts.first(lambda: kinds.find(own.folder) is not None or kinds.find(earlier.folder) is None):
        return own
    log.info(
        "Using the vocabulary that is already in the store, with lowercase=%s and strip_accents=%s. To learn one anew, "
        "name another data.store.",
        earlier.casing.lowercase,
        earlier.casing.strip_accents,
    )
    return earlier


def _open(settings: Settings, workdir: files.PathLike) -> tuple[Inputs, recipe.Recipe]:
    """Makes the checks that `train` would, before any long work."""
    inputs = open_inputs(settings, Workdir(files.path(workdir)), weights=False)
    if inputs.holds_records():
        raise UserError("TFRecords need no preparing; `bertjax train` reads them as they are.")
    inputs = suited_to_corpus(inputs)
    run_recipe = recipe.build(inputs.settings, inputs.model)
    suitability.check_known_corpus(inputs.settings, run_recipe)
    hosts.first(lambda: listing.mark_as_own(inputs.workdir.path))
    return inputs, run_recipe


def _as_begun(inputs: Inputs, fingerprints: Sequence[str]) -> Tokenizer | None:
    """Returns the vocabulary of a run that has begun on this corpus. Another release may not learn the same one."""
    stored = inputs.workdir.stored_config()
    file = kinds.find(inputs.workdir.blueprint)
    if stored is None or file is None or not inputs.workdir.has_progress():
        return None
    kept = kinds.read(file, Casing())
    began_with = (stored["fingerprints"].get("data.corpus"), stored["fingerprints"].get("data.vocab"))
    return kept if began_with == (" ".join(fingerprints), kept.fingerprint) else None


def _drop_if_damaged(folder: files.Path) -> None:
    """A machine that loses power may leave a file empty."""
    written = [folder / name for name in kinds.file_names()]
    if any(file.exists() and not file.stat().length for file in written):
        folder.rmtree(missing_ok=True)


def _as_in_version_1(store: files.Path, fingerprints: Sequence[str], size: int, asked: Casing) -> Location:
    """Returns where version 1 kept it. That lower-cased any text, and stripped accents along with capitals."""
    lowercase = asked.lowercase is not False
    casing = Casing(lowercase, lowercase if asked.strip_accents is None else asked.strip_accents)
    splits_chinese = True
    rules = [casing.lowercase, casing.strip_accents, splits_chinese]
    return Location(_folder(store, fingerprints, size, rules), casing)


def _folder(store: files.Path, fingerprints: Sequence[str], size: int, rules: Sequence[object]) -> files.Path:
    identity = json.dumps([fingerprints, size, rules])
    return store / f"vocab-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
