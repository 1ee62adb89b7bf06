"""A pre-trained model on plain text: its masked-LM loss, its bits a byte, and its loss along a long example."""

import functools
import itertools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from bertjax.data.corpus import sources
from bertjax.errors import UserError
from bertjax.evaluating import masks
from bertjax.evaluating.request import Evaluated, EvaluationRequest, check_head, open_baseline
from bertjax.inference.model import Model
from bertjax.probing import bits
from bertjax.probing.probe import LENGTH, Blanked, Guesses, guesses, shifted
from bertjax.tasks.outcomes import Compared, Outcomes, Ratios
from bertjax.tasks.task import from_fields

OPTIONS = ("baseline", "characters", "positions")
CHARACTERS = 500_000
POSITIONS = 1024  # How far the loss by position goes, unless the user asks for more.

_MANY_UNKNOWN = 0.01
_FIRST_POSITIONS = 64  # The later ranges of positions double.
_TOKENS_BY_POSITION = 1 << 15  # That are read again in long examples, or else `_FEWEST_LONG_EXAMPLES`.
_FEWEST_LONG_EXAMPLES = 8
_UNREADABLE = 0.2  # A loss that is higher by this many nats than in short examples.

log = logging.getLogger(__name__)


def applies(model: Model, request: EvaluationRequest) -> bool:
    return True


def evaluate(model: Model, request: EvaluationRequest) -> Evaluated:
    check_head(model, request.model_name)
    length = model.bundle.length_limit(request.max_length, LENGTH)
    longest = _longest(model, request, length)
    baseline = _baseline(request, model, length)
    passages, is_whole = _read(request)
    texts = _blanked(passages, model, length)
    if not texts:
        raise UserError(f"{request.path} has no text to score.")
    facts = _facts(texts, model, length) | {"whole_corpus": is_whole}
    has_own_pieces = baseline is not None and baseline.tokenizer.fingerprint != model.tokenizer.fingerprint
    if baseline and has_own_pieces:
        log.info("The baseline has another tokenizer, so only the two models' bits a byte compare.")
        facts["baseline_unknown_rate"] = _unknown_rate(_blanked(passages, baseline, length), baseline, "the baseline's")
    extent = "all of" if is_whole else "a sample from all over"
    log.info("Scoring %s tokens, which are %s %s.", f"{facts['tokens']:,}", extent, request.path)

    found = guesses(model, texts, len(texts))
    probe = bits.BitsPerByte(passages)
    by_piece: Outcomes = _by_example(texts, found)
    by_byte: Outcomes = probe.score(model, length)
    if baseline:
        by_byte = Compared(by_byte, probe.score(baseline, length))
    if baseline and not has_own_pieces:
        by_piece = Compared(by_piece, _by_example(texts, guesses(baseline, texts, len(texts))))
    facts |= _by_position(model, texts, found.losses, length, longest)
    return Evaluated("next_token" if model.config.causal else "masked_lm", by_piece, facts, more=(by_byte,))


def _longest(model: Model, request: EvaluationRequest, length: int) -> int:
    """Returns the length of the examples in which the loss by position is measured."""
    longest = request.options.get("positions", max(min(POSITIONS, model.bundle.length_limit(None)), length))
    model.config.check_length(longest, "--positions")
    if longest < length:
        raise UserError(f"--positions={longest} must be at least --max-length, which is {length}.")
    return longest


def _baseline(request: EvaluationRequest, model: Model, length: int) -> Model | None:
    baseline = open_baseline(request, needs_head=True)
    if baseline is None:
        return None
    baseline.bundle.length_limit(length)
    if baseline.config.causal != model.config.causal:
        raise UserError(
            f"The losses of {request.options['baseline']} and {request.model_name} do not compare: only one reads left "
            "to right. Compare them on minimal pairs, or with --probe."
        )
    return baseline


def _read(request: EvaluationRequest) -> tuple[list[str], bool]:
    """Returns passages of consecutive sentences, and whether they are the whole corpus."""
    if not request.path:
        raise UserError(f"Give a corpus with --data. {request.model_name} is not fine-tuned, so it has no dev set.")
    characters = request.options.get("characters", CHARACTERS)
    if characters < 1:
        raise UserError(f"--characters={characters} must be at least 1.")
    keys = dict(request.data_keys)
    if "text" in keys:
        keys["text_key"] = keys.pop("text")
    if unused := sorted(keys.keys() - vars(sources.Reading()).keys()):
        raise UserError(
            f"{unused[0]} is for a labelled file, but {request.model_name} has no fine-tuned head, and is scored on a "
            "corpus. Fine-tune it first, or add --probe."
        )
    log.info("%s has no fine-tuned head, so %s is read as a corpus.", request.model_name, request.path)
    return bits.read_passages(request.path, from_fields(sources.Reading, keys), characters)


def _blanked(passages: Sequence[str], model: Model, length: int) -> list[Blanked]:
    blank = shifted if model.config.causal else functools.partial(masks.masked, tokenizer=model.tokenizer)
    found = (blank(example) for example in masks.examples(passages, model.tokenizer, length))
    return [blanked for blanked in found if len(blanked.targets)]


def _facts(texts: Sequence[Blanked], model: Model, length: int) -> dict[str, Any]:
    overhead = model.tokenizer.template.overhead(is_pair=False)
    return {
        "tokens": sum(text.example.length - overhead for text in texts),
        "predictions": sum(len(text.targets) for text in texts),
        "unknown_rate": _unknown_rate(texts, model, "this model's"),
        "max_length": length,
        "masks": masks.fingerprint(texts),
    }


def _unknown_rate(texts: Sequence[Blanked], model: Model, whose: str) -> float:
    """Returns the share of the targets that the vocabulary lacks, and refuses one that leaves nothing to measure."""
    unknown = float(np.mean(np.concatenate([text.targets for text in texts]) == model.tokenizer.unk_id)) if texts else 1
    if unknown > bits.MOSTLY_UNKNOWN:
        raise UserError(
            f"{unknown:.0%} of the pieces to predict are unknown to {whose} vocabulary, so its loss would mean "
            "nothing. Score it on text in a language that it knows, or choose a multilingual model."
        )
    if unknown > _MANY_UNKNOWN:
        log.warning("%.1f%% of the pieces to predict are unknown ones, which flatters %s loss.", 100 * unknown, whose)
    return unknown


def _by_example(texts: Sequence[Blanked], found: Guesses) -> Ratios:
    """Returns the loss and accuracy over all predictions. Those of one example are resampled together."""
    counts = np.array([len(text.targets) for text in texts])
    example = np.repeat(np.arange(len(texts)), counts)
    sums = {"masked_lm_loss": found.losses, "masked_lm_accuracy": found.are_right}
    return Ratios({name: np.bincount(example, values) for name, values in sums.items()}, counts)


def _by_position(
    model: Model, texts: Sequence[Blanked], short_losses: np.ndarray, length: int, longest: int
) -> dict[str, Any]:
    """Asks for the same pieces again in long examples, and returns the loss in each range of positions there.

    Beside each stands the loss of the same pieces in short examples, so that a hard stretch of text misleads nobody.
    """
    joined = masks.joined(texts, model.tokenizer.template, longest)
    long_texts = list(itertools.islice(joined, max(_TOKENS_BY_POSITION // longest, _FEWEST_LONG_EXAMPLES)))
    losses = guesses(model, long_texts, len(long_texts)).losses
    positions = np.concatenate([text.positions for text in long_texts])
    rises = losses - short_losses[: len(losses)]

    ranges: list[dict[str, Any]] = []
    unreadable = []
    start, stop = 0, _FIRST_POSITIONS
    while start <= positions.max():
        inside = (start <= positions) & (positions < stop)
        if count := int(inside.sum()):
            loss, rise = float(losses[inside].mean()), float(rises[inside].mean())
            span = [start, min(stop, longest)]
            ranges.append({"positions": span, "loss": loss, "in_short_examples": loss - rise, "predictions": count})
            if rise > max(_UNREADABLE, 3 * rises[inside].std() / np.sqrt(count)):
                unreadable.append(start)
        start, stop = stop, 2 * stop
    if not unreadable:
        tried = max(text.example.length for text in long_texts)  # A small corpus may not fill a long example.
        return {"loss_by_position": ranges, "readable_length": longest if tried > longest - length else tried}
    readable = max(unreadable[0], length)
    log.warning("This model guesses worse in examples of %d tokens. Keep its inputs within %d.", longest, readable)
    return {"loss_by_position": ranges, "readable_length": readable}
