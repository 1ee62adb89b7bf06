"""What `prepare` does, and `train` does first: from a corpus to a tokenizer, a token store and a corpus report."""

import hashlib
import json
import logging
from collections.abc import Sequence
from typing import NamedTuple

from bertjax.data.corpus import own_folders, sources, store
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.errors import UserError
from bertjax.pretraining import recipe, summary
from bertjax.pretraining.inputs import Inputs, open_inputs
from bertjax.pretraining.recipe import Recipe
from bertjax.pretraining.settings import Settings
from bertjax.system import files, hosts
from bertjax.text import kinds, learning
from bertjax.text.tokenizer import Tokenizer
from bertjax.training.workdir import Workdir

REPORT = "corpus.json"

# The first release had only WordPiece, and hashed in the kind's place that Chinese characters are split.
_KIND_IN_STORE_NAMES = {"wordpiece": True}

log = logging.getLogger(__name__)


class Prepared(NamedTuple):
    parts: Parts
    pipelines: list[Pipeline]  # One for each phase.


def prepare(settings: Settings, workdir: files.PathLike) -> None:
    inputs = open_inputs(settings, Workdir(files.path(workdir)), weights=False)
    if inputs.holds_records():
        raise UserError("TFRecords need no preparing; `bertjax train` reads them as they are.")
    run_recipe = recipe.build(inputs.settings, inputs.model)
    hosts.first(lambda: own_folders.mark(inputs.workdir.path))
    fingerprints = store.fingerprints(inputs.store, inputs.sources)
    tokenizer = inputs.tokenizer or learned_tokenizer(inputs, fingerprints)
    prepared = open_pipelines(inputs, fingerprints, tokenizer, run_recipe)
    report(inputs, prepared, tokenizer, run_recipe)
    log.info("The token store is ready in %s.", inputs.store)


def learned_tokenizer(inputs: Inputs, fingerprints: Sequence[str]) -> Tokenizer:
    """Learns a vocabulary from the corpus, once, and keeps it in the store."""
    data = inputs.settings.data
    size = inputs.model.vocab_size
    casing = kinds.named(data.tokenizer_kind).casing_to_learn(data.casing)
    kind = _KIND_IN_STORE_NAMES.get(data.tokenizer_kind, data.tokenizer_kind)
    identity = [fingerprints, size, [casing.lowercase, casing.strip_accents, kind]]
    folder = inputs.store / f"vocab-{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}"
    hosts.first(lambda: _drop_if_damaged(folder))
    return learning.learn_once(data.tokenizer_kind, folder, lambda: sources.sample(inputs.sources), size, casing)


def _drop_if_damaged(folder: files.Path) -> None:
    """A machine that loses power may leave a file empty."""
    written = [folder / name for name in kinds.file_names()]
    if any(file.exists() and not file.stat().length for file in written):
        folder.rmtree(missing_ok=True)


def open_pipelines(inputs: Inputs, fingerprints: Sequence[str], tokenizer: Tokenizer, run_recipe: Recipe) -> Prepared:
    """Builds what the store lacks, and makes a pipeline for each phase."""
    settings = inputs.settings
    tokens = [
        store.ensure(inputs.store, source, fingerprint, tokenizer)
        for source, fingerprint in zip(inputs.sources, fingerprints, strict=True)
    ]
    parts = Parts(tokens, settings.data.held_out)
    pipelines = [
        Pipeline(
            parts, tokenizer, phase.rows, phase.batch_size, (settings.run.seed, phase.number), settings.data.weights
        )
        for phase in run_recipe.phases
    ]
    return Prepared(parts, pipelines)


def report(inputs: Inputs, prepared: Prepared, tokenizer: Tokenizer, run_recipe: Recipe) -> None:
    """Logs what the corpus holds and what the run will make of it, and writes that to corpus.json."""
    rows_and_yields = [
        (phase.steps * phase.batch_size, pipeline.per_row)
        for phase, pipeline in zip(run_recipe.phases, prepared.pipelines, strict=True)
    ]
    found = summary.summarize(prepared.parts, tokenizer, rows_and_yields)
    found["token_slots"] = run_recipe.token_slots()

    def announce() -> None:
        summary.announce(found, run_recipe.phases[0].rows.next_sentence)
        files.write_json(inputs.workdir.path / REPORT, found)
        if files.is_writable(inputs.store):  # `plan` knows only the store.
            files.write_json(inputs.store / REPORT, found)

    hosts.first(announce)
