"""Whether the input keeps up with the step. It is measured on a sample, since tokenising all may take hours."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterable, Iterator, Sequence

from bertjax.checking import results, storage
from bertjax.checking.results import PASS, SKIPPED, WARN, CheckContext, CheckResult
from bertjax.data.corpus import layouts, sources, store
from bertjax.pretraining import batches, preparation
from bertjax.system import files, hosts, runtime
from bertjax.training import sharding

SAMPLE_CHARACTERS = 2_000_000
_FILES_PER_SOURCE = 4
_LONGEST_SECONDS = 10
_MOST_BATCHES = 4096
_AMPLE = 5  # Times the step's rate. Measuring stops there.


def check_input(context: CheckContext) -> CheckResult:
    own = context.own_run
    assert own is not None
    if own.inputs.holds_records():
        return CheckResult(
            SKIPPED, "TFRecords are read through an index of all their files, which takes too long to make."
        )
    runtime.tensorflow()  # On all hosts, before any could be left waiting for one that lacks it.

    folder = storage.scratch_folder(context)
    sample = folder / "sample.txt"
    characters = hosts.first(lambda: _write_sample(own.inputs.sources, sample))
    settings = own.inputs.settings
    data = dataclasses.replace(
        settings.data,
        corpus=str(sample),
        reading=sources.Reading("sentences"),
        store=str(folder / "store"),
    )
    inputs = dataclasses.replace(own.inputs, settings=dataclasses.replace(settings, data=data))
    unweighted = [dataclasses.replace(phase, weights=()) for phase in own.recipe.phases]  # The sample is one source.
    with _without_progress_lines():
        fingerprints = store.fingerprints(inputs.store, inputs.sources)
        tokenizer = inputs.tokenizer or preparation.learned_tokenizer(inputs, fingerprints)
        prepared = batches.open_pipelines(
            inputs, fingerprints, tokenizer, dataclasses.replace(own.recipe, phases=unweighted)
        )

    parts = [CheckResult(PASS, f"Measured on a sample of {characters:,} characters, with the devices idle.")]
    try:
        for phase, pipeline in zip(own.recipe.phases, prepared.pipelines, strict=True):
            rows = sharding.local_rows(own.placement.mesh, phase.batch_size)
            step_seconds = context.step_seconds.get(phase.number)
            enough = _AMPLE / step_seconds if step_seconds else 0.0
            rate = _batches_per_second(pipeline.batches(0, _MOST_BATCHES, rows, data.parallel), enough)
            parts.append(_judge(phase.number, rate, step_seconds))
    finally:
        for file in files.walk(inputs.store) if files.is_remote(folder) else ():
            files.drop_local_copy(file)
    return results.together(parts)


def _write_sample(corpus: Sequence[sources.Source], file: files.Path) -> int:
    """The openings of a few files from across each source, a sentence a line. Returns the number of characters."""
    items: list[sources.Readable] = []
    for source in corpus:
        stride = max(len(source.items) // _FILES_PER_SOURCE, 1)
        items += source.items[::stride][:_FILES_PER_SOURCE]
    lines: list[str] = []
    for item in items:
        lines += _opening(item.sentences(), SAMPLE_CHARACTERS // len(items))
        lines.append(layouts.BREAK)
    files.write_text(file, "\n".join(lines))
    return sum(map(len, lines))


def _opening(sentences: Iterable[str], characters: int) -> Iterator[str]:
    for sentence in sentences:
        yield sentence[:characters]
        characters -= len(sentence)
        if characters <= 0:
            return


def _batches_per_second(batches: Iterable[object], enough: float) -> float:
    """A rate that the input is seen to reach. Batches are built many at a time, so it is the best from the start."""
    start = time.perf_counter()
    best = 0.0
    for count, _ in enumerate(batches, start=1):
        seconds = time.perf_counter() - start
        best = max(best, count / seconds)
        if best >= enough or seconds > _LONGEST_SECONDS:
            break
    return best


def _judge(phase_number: int, rate: float, step_seconds: float | None) -> CheckResult:
    if step_seconds is None:
        return CheckResult(SKIPPED, f"Phase {phase_number}: batches come, but there is no step's time to compare with.")
    detail = f"Phase {phase_number}: at least {rate:,.1f} batches a second, and the steps use {1 / step_seconds:,.1f}."
    if rate * step_seconds >= 1:
        return CheckResult(PASS, detail)
    return CheckResult(
        WARN, f"{detail} The devices will wait. Use hosts with more CPU for each, and data.parallel=True."
    )


@contextlib.contextmanager
def _without_progress_lines() -> Iterator[None]:
    """Silences progress lines, which would speak of a corpus and a store that are not the user's."""
    log = logging.getLogger("bertjax")
    level = log.level
    log.setLevel(logging.WARNING)
    try:
        yield
    finally:
        log.setLevel(level)
