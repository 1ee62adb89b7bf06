"""A pre-trained model on plain text: its masked-LM loss, on masks that are the same for every model."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from bertjax.data.corpus import sources
from bertjax.errors import UserError
from bertjax.evaluating import masks
from bertjax.evaluating.masks import Blanked
from bertjax.evaluating.request import Evaluated, EvaluationRequest
from bertjax.inference.model import Model, load
from bertjax.system import files, progress
from bertjax.tasks import predicting
from bertjax.tasks.outcomes import Outcomes, Scores
from bertjax.tasks.task import from_fields

OPTIONS = ("baseline", "characters")
LENGTH = 128  # Not each model's own, since the masks depend on it.
CHARACTERS = 500_000

_CHUNK_TOKENS = 1 << 14
_MANY_UNKNOWN, _MOSTLY_UNKNOWN = 0.01, 0.8

log = logging.getLogger(__name__)


class PerPrediction(Outcomes):
    """Each score is a mean over all predictions. Those of one example go together, so are resampled together."""

    def __init__(self, sums: Mapping[str, np.ndarray], counts: np.ndarray):
        self._sums, self._counts = sums, counts

    def __len__(self) -> int:
        return len(self._counts)

    def scores_of(self, chosen: np.ndarray) -> Scores:
        count = self._counts[chosen].sum()
        return {name: float(sums[chosen].sum() / count) for name, sums in self._sums.items()}


def applies(model: Model, request: EvaluationRequest) -> bool:
    return True


def evaluate(model: Model, request: EvaluationRequest) -> Evaluated:
    _check_head(model, request.model_name)
    length = model.bundle.length_limit(request.max_length, LENGTH)
    baseline = _baseline(request, model, length) if "baseline" in request.options else None
    text, is_whole = _read(request)
    texts = _blanked(text, model, length)
    if not texts:
        raise UserError(f"{request.path} has no text to score.")
    facts = _facts(texts, model, length) | {"whole_corpus": is_whole}
    extent = "all of" if is_whole else "a sample from all over"
    log.info("Scoring %s tokens, which are %s %s.", f"{facts['tokens']:,}", extent, request.path)

    sums = _sums(model, texts)
    if baseline:
        before = _sums(baseline, texts)
        # The same examples are drawn for both models, so a change has a far narrower interval than either score.
        changes = {f"{name}_change": sums[name] - before[name] for name in sums}
        sums |= {f"baseline_{name}": values for name, values in before.items()} | changes
    counts = np.array([len(text.targets) for text in texts])
    return Evaluated("next_token" if model.config.causal else "masked_lm", PerPrediction(sums, counts), facts)


def _check_head(model: Model, name: str) -> None:
    if "masked_lm" in model.parts:
        return
    advice = "Fine-tune it, and evaluate that."
    if (generator := files.path(name) / "generator").exists():
        advice = f"Its generator has a masked-LM head: use --model {generator}."
    raise UserError(f"{name} has no masked-LM head for a corpus, and no fine-tuned one for a labelled file. {advice}")


def _baseline(request: EvaluationRequest, model: Model, length: int) -> Model:
    name = request.options["baseline"]
    baseline = load(name, lowercase=request.lowercase, strip_accents=request.strip_accents)
    _check_head(baseline, name)
    baseline.bundle.length_limit(length)
    if baseline.tokenizer.fingerprint != model.tokenizer.fingerprint or baseline.config.causal != model.config.causal:
        raise UserError(
            f"The losses of {name} and {request.model_name} do not compare: they have different tokenizers, or only "
            "one reads left to right. Fine-tune both on one task, and compare those scores."
        )
    return baseline


def _read(request: EvaluationRequest) -> tuple[list[list[str]], bool]:
    """Passages of consecutive sentences, and whether they are the whole corpus."""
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
            "corpus. Fine-tune it first."
        )
    log.info("%s has no fine-tuned head, so %s is read as a corpus.", request.model_name, request.path)
    opened = sources.open_sources(request.path, from_fields(sources.Reading, keys), sources.Selection.SCORING)
    if any(source.holds_records() for source in opened):
        raise UserError(f"{request.path} holds TFRecords, which are masked already. Give the text itself.")
    passages = list(sources.passages(opened, characters))
    looked_small = sum(item.text_size for source in opened for item in source.items) <= characters
    was_cut = sum(len(sentence) for passage in passages for sentence in passage) >= characters
    return passages, looked_small and not was_cut


def _blanked(text: Sequence[Sequence[str]], model: Model, length: int) -> list[Blanked]:
    blank = masks.shifted if model.config.causal else functools.partial(masks.masked, tokenizer=model.tokenizer)
    found = (blank(example) for example in masks.examples(text, model.tokenizer, length))
    return [blanked for blanked in found if len(blanked.targets)]


def _facts(texts: Sequence[Blanked], model: Model, length: int) -> dict[str, Any]:
    targets = np.concatenate([text.targets for text in texts])
    unknown = float(np.mean(targets == model.tokenizer.unk_id))
    if unknown > _MOSTLY_UNKNOWN:
        raise UserError(
            f"{unknown:.0%} of the pieces to predict are unknown to this model's vocabulary, so its loss would mean "
            "nothing. Score it on text in a language that it knows, or choose a multilingual model."
        )
    if unknown > _MANY_UNKNOWN:
        log.warning("%.1f%% of the pieces to predict are unknown ones, which flatters the loss.", 100 * unknown)
    overhead = model.tokenizer.template.overhead(is_pair=False)
    return {
        "tokens": sum(text.example.length - overhead for text in texts),
        "predictions": len(targets),
        "unknown_rate": unknown,
        "max_length": length,
        "masks": masks.fingerprint(texts),
    }


def _sums(model: Model, texts: Sequence[Blanked]) -> dict[str, np.ndarray]:
    """Returns each text's summed loss and its number of right guesses."""
    losses, right = [], []
    waiting = progress.logged(texts, "Scoring", len(texts))
    for chunk in predicting.in_chunks(waiting, lambda text: text.example.length, _CHUNK_TOKENS):
        examples, places, by_text = zip(*chunk, strict=True)
        targets = np.concatenate(by_text)
        scores = model.network.masked_lm(examples, places, 1, targets)
        starts = np.cumsum([0, *map(len, by_text[:-1])])
        losses.append(np.add.reduceat(scores.losses.astype(np.float64), starts))
        right.append(np.add.reduceat((scores.ids[:, 0] == targets).astype(np.float64), starts))
    return {"masked_lm_loss": np.concatenate(losses), "masked_lm_accuracy": np.concatenate(right)}
