"""What `evaluate` does: scores a saved model on a labelled file, a search, minimal pairs or a corpus."""

import logging
import math
from typing import Any

from bertjax.errors import UserError
from bertjax.evaluating import corpus, labelled, probes, search
from bertjax.evaluating.request import Evaluation, EvaluationRequest, scores_and_intervals
from bertjax.inference.model import OnnxModel, load
from bertjax.tasks.outcomes import CONFIDENCE

_MOST_CONFUSED_CLASSES = 500
# The first that applies to a model and its data is used.
EVALUATIONS: tuple[Evaluation, ...] = (probes.WithLinearProbe(), probes.OnMinimalPairs(), search, labelled, corpus)

log = logging.getLogger(__name__)


def evaluate(request: EvaluationRequest) -> dict[str, Any]:
    model = load(request.model_name, lowercase=request.lowercase, strip_accents=request.strip_accents)
    evaluation = next(evaluation for evaluation in EVALUATIONS if evaluation.applies(model, request))
    if unused := sorted(request.options.keys() - evaluation.OPTIONS):
        raise UserError(f"--{unused[0]} has no meaning for this model and data. Leave it out.")
    kind, outcomes, facts, more = evaluation.evaluate(model, request)

    scores = {name: score for each in (outcomes, *more) for name, score in each.scores().items()}
    if not all(map(math.isfinite, scores.values())):
        raise UserError("The scores are not finite. The model's weights may have diverged.")
    result: dict[str, Any] = {**scores, "task": kind, "examples": len(outcomes), **facts}
    if isinstance(model, OnnxModel):
        result["onnx_file"] = model.file.name
    if request.resamples:
        result["intervals"] = {}
        for each in (outcomes, *more):
            result["intervals"] |= scores_and_intervals(each, request.resamples)["intervals"]
        result["bootstrap"] = {"confidence": CONFIDENCE, "resamples": request.resamples}
    by_class = outcomes.by_class()
    if by_class:
        result["per_class"] = {label: figures._asdict() for label, figures in by_class.items()}
    if len(by_class) > _MOST_CONFUSED_CLASSES:
        log.info("With over %d classes, the confusion matrix is left out.", _MOST_CONFUSED_CLASSES)
    elif confusion := outcomes.confusion():
        result["confusion_matrix"] = confusion._asdict()
    return result
