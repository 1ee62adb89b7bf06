"""Each phase's batches and held-out rows, from the token store or from ready-made TFRecords."""

import abc
import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from bertjax.data.corpus import indexes, store
from bertjax.data.sampling import pipeline, recipe
from bertjax.data.sampling.examples import Documents
from bertjax.data.sampling.packing import Rows
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.data.sampling.tfrecords import Records
from bertjax.pretraining import suitability, summary
from bertjax.pretraining.inputs import Inputs
from bertjax.pretraining.recipe import Phase, Recipe, Settings
from bertjax.probing.probe import sampled
from bertjax.system import files, hosts
from bertjax.text.tokenizer import Tokenizer

# Goes up whenever the same store, config and step give another batch of text. A run that has none stored began with 1.
ORDER_VERSION = 2
_TOKENS_TO_REPAY_TENSORFLOW = 1 << 25  # For fewer, one thread is enough, and TensorFlow takes seconds to load.
_FEWEST_EVAL_ROWS = 128
_SOURCES_NAMED_IN_FULL = 3  # In an index's name, as the first release named them. More are hashed.
_HELD_OUT_TOKENS, _PASSAGE_TOKENS = 1 << 15, 512  # Of the sample of held-out text, and of each of its passages.
REPORT, HELD_OUT = "corpus.json", "held_out.json"


@dataclasses.dataclass(frozen=True)
class Feed(abc.ABC):
    settings: Settings
    phase: Phase

    @abc.abstractmethod
    def batches(self, done: int, rows: np.ndarray) -> Iterator[Rows]:
        """Yields these rows of each global batch, from the run's step `done` to the end of the phase."""

    @abc.abstractmethod
    def held_out(self) -> dict[str, Rows]:
        """Rows to evaluate on, by the name of their split."""

    @abc.abstractmethod
    def describe(self) -> str:
        """What a step's rows hold."""


@dataclasses.dataclass(frozen=True)
class TextFeed(Feed):
    source: pipeline.Pipeline
    scored_text: Documents
    tokenizer: Tokenizer

    def batches(self, done: int, rows: np.ndarray) -> Iterator[Rows]:
        tokens_left = (self.phase.stop - done) * len(rows) * self.phase.rows.length
        parallel = self.settings.data.parallel and tokens_left >= _TOKENS_TO_REPAY_TENSORFLOW
        return self.source.batches(done - self.phase.start, self.phase.steps, rows, parallel)

    def held_out(self) -> dict[str, Rows]:
        """Returns held-out rows at the usual length, so that all runs compare, and at a longer phase's own.

        A left-to-right phase has another loss, and so a split of its own.
        """
        text = self.scored_text
        if not len(text.tokens):
            return {}
        settings, rows = self.settings, self.phase.rows
        usual_length = min(recipe.EVAL_LENGTH, self.phase.model.max_position_embeddings)
        lengths = {"eval_causal" if self.phase.is_detour else "eval": usual_length}
        if rows.length > usual_length and not self.phase.is_detour:
            lengths[f"eval_{rows.length}"] = rows.length
        # A trial of a few steps should not spend longer on evaluation than on training.
        most_rows = min(settings.data.eval_rows, max(settings.steps * settings.batch_size, _FEWEST_EVAL_ROWS))
        most_tokens = most_rows * usual_length
        return {
            split: recipe.evaluation_rows(text, self.tokenizer, rows, length, math.ceil(most_tokens / length))
            for split, length in lengths.items()
        }

    def describe(self) -> str:
        verb = "packed with about" if self.phase.rows.per_row > 1 else "holding"
        examples = round(self.source.per_row.examples * self.phase.batch_size)
        return f"{verb} {examples:,} examples, {self.source.per_row.fill:.1%} full"


@dataclasses.dataclass(frozen=True)
class RecordsFeed(Feed):
    records: Records

    def batches(self, done: int, rows: np.ndarray) -> Iterator[Rows]:
        phase = self.phase
        seed = self.settings.run.seed if self.settings.data.shuffle else None
        return self.records.batches(done, phase.stop, phase.batch_size, rows, seed, phase.rows.next_sentence)

    def held_out(self) -> dict[str, Rows]:
        return {}

    def describe(self) -> str:
        epochs = self.phase.stop * self.phase.batch_size / len(self.records)
        order = "shuffled" if self.settings.data.shuffle else "in order"
        return f"from {len(self.records):,} ready-made records ({epochs:,.2f} epochs, {order}, nothing held out)"


def open_feeds(
    inputs: Inputs,
    fingerprints: Sequence[str],
    tokenizer: Tokenizer,
    recipe: Recipe,
    records: Records | None,
    once_tokenised: Callable[[], None],
) -> list[Feed]:
    """Returns a feed for each phase. Builds what the token store lacks, and reports on the corpus."""
    if records is not None:
        return _from_records(inputs, fingerprints, tokenizer, recipe, records)
    prepared = open_pipelines(inputs, fingerprints, tokenizer, recipe, once_tokenised)
    report(inputs, prepared, tokenizer, recipe)
    hosts.first(lambda: _write_held_out(prepared.scored_text, tokenizer, inputs.workdir.path / HELD_OUT))
    return [
        TextFeed(inputs.settings, phase, source, prepared.scored_text, tokenizer)
        for phase, source in zip(recipe.phases, prepared.pipelines, strict=True)
    ]


def _from_records(
    inputs: Inputs, fingerprints: Sequence[str], tokenizer: Tokenizer, recipe: Recipe, records: Records
) -> list[Feed]:
    corpus = "-".join(fingerprints)
    if len(fingerprints) > _SOURCES_NAMED_IN_FULL:
        corpus = hashlib.sha256(corpus.encode()).hexdigest()[:16]
    records.index(inputs.store / f"records-{corpus}-{tokenizer.fingerprint}", len(tokenizer))
    (phase,) = recipe.phases
    suitability.check_epochs(inputs.settings, phase.stop * phase.batch_size / len(records))
    return [RecordsFeed(inputs.settings, phase, records)]


class Prepared(NamedTuple):
    parts: Parts
    pipelines: list[Pipeline]  # One for each phase.
    scored_text: Documents  # What evaluation reads of the held-out parts.


def open_pipelines(
    inputs: Inputs,
    fingerprints: Sequence[str],
    tokenizer: Tokenizer,
    run_recipe: Recipe,
    once_tokenised: Callable[[], None] = lambda: None,
) -> Prepared:
    """Builds what the store lacks, calls `once_tokenised`, and makes a pipeline for each phase."""
    data, seed = inputs.settings.data, inputs.settings.run.seed
    folders = _index_folders(inputs)
    tokens = [
        store.ensure(inputs.store, source, fingerprint, tokenizer).with_checked_reads(folders)
        for source, fingerprint in zip(inputs.sources, fingerprints, strict=True)
    ]
    parts = Parts(tokens, data.held_out)
    once_tokenised()
    pipelines = [
        Pipeline(parts, tokenizer, phase.rows, phase.batch_size, (seed, phase.number), phase.weights, folders)
        for phase in run_recipe.phases
    ]
    scored_text = parts.held_out_text if data.score_repeats else recipe.unseen_text(parts, folders)
    return Prepared(parts, pipelines, scored_text)


def report(inputs: Inputs, prepared: Prepared, tokenizer: Tokenizer, run_recipe: Recipe) -> None:
    """Logs what the corpus holds and what the run will make of it, and writes that to corpus.json."""
    uses = [pipeline.use(phase.steps) for phase, pipeline in zip(run_recipe.phases, prepared.pipelines, strict=True)]
    first = next(phase for phase in run_recipe.phases if not phase.is_detour)
    rows = first.rows
    true_pairs = prepared.pipelines[first.number - 1].per_row.true_pairs if rows.next_sentence else None
    masks_whole_words = rows.masking is not None and rows.masking.whole_word and rows.masking.ngram == 1
    found = summary.summarize(
        prepared.parts, prepared.scored_text, tokenizer, uses, true_pairs, _index_folders(inputs), masks_whole_words
    )
    found["token_slots"] = run_recipe.token_slots()

    def announce() -> None:
        summary.announce(found)
        insists = "next_sentence" in inputs.settings.chosen_by_user or inputs.workdir.has_progress()
        summary.check_pairs(found, prepared.parts, insists)
        suitability.check_epochs(inputs.settings, found["epochs"])
        files.write_json(inputs.workdir.path / REPORT, found)
        if files.is_writable(inputs.store):  # `plan` knows only the store.
            files.write_json(inputs.store / REPORT, found)

    hosts.first(announce)


def _write_held_out(text: Documents, tokenizer: Tokenizer, file: files.Path) -> None:
    """Writes passages from all over the held-out text, on which `report` can score a model with any vocabulary."""
    spans = [
        (start, min(start + _PASSAGE_TOKENS, stop))
        for first, stop in text.sentences[text.documents].tolist()
        for start in range(first, stop, _PASSAGE_TOKENS)
    ]
    chosen = sampled(spans, _HELD_OUT_TOKENS / max(len(text.tokens), 1), least=1)
    files.write_json(file, {"passages": [tokenizer.decode(text.tokens[start:stop].tolist()) for start, stop in chosen]})


def _index_folders(inputs: Inputs) -> list[files.Path]:
    """The workdir's serves a store that cannot be written."""
    return [inputs.store / indexes.FOLDER, inputs.workdir.path / indexes.FOLDER]
