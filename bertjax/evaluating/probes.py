"""Any model on minimal pairs, or frozen under a linear classifier or tagger."""

import collections
import dataclasses
from typing import Any

from bertjax.data.tables.source import ReadOptions
from bertjax.errors import UserError
from bertjax.evaluating.request import Evaluated, EvaluationRequest, check_head, open_baseline, scores_and_intervals
from bertjax.inference.model import Model
from bertjax.probing import linear, minimal_pairs
from bertjax.probing.minimal_pairs import PairColumns
from bertjax.probing.probe import Probe
from bertjax.tasks.outcomes import Compared, Outcomes, Subset

MAX_GROUPS = 1000


class OnMinimalPairs:
    OPTIONS = ("baseline", *PairColumns._fields)

    def applies(self, model: Model, request: EvaluationRequest) -> bool:
        if request.path is None:
            return False
        names_columns = not request.options.keys().isdisjoint(("good", "bad"))
        return names_columns or (model.bundle.task is None and minimal_pairs.is_in(_data(request)))

    def evaluate(self, model: Model, request: EvaluationRequest) -> Evaluated:
        check_head(model, request.model_name)
        for key in sorted(request.data_keys.keys() & {"text", "text_pair", "label", "labels"}):
            raise UserError(f"{key} has no meaning for minimal pairs. Name their columns with --good and --bad.")
        columns = PairColumns(**{name: request.options[name] for name in PairColumns._fields & request.options.keys()})
        probe = minimal_pairs.read(_data(request), columns)
        members = collections.defaultdict(list)
        for index, pair in enumerate(probe.pairs):
            members[pair.group].append(index)
        if len(members) > MAX_GROUPS:
            raise UserError(
                f"The pairs are in {len(members):,} groups, and the limit is {MAX_GROUPS:,}. Name another column with "
                "--group, or remove that one."
            )

        outcomes = _outcomes(probe, model, request)
        groups = {
            group: scores_and_intervals(Subset(outcomes, indices), request.resamples) | {"examples": len(indices)}
            for group, indices in members.items()
        }
        return Evaluated("minimal_pairs", outcomes, {"groups": groups} if any(groups) else {})


class WithLinearProbe:
    OPTIONS = ("probe", "baseline")

    def applies(self, model: Model, request: EvaluationRequest) -> bool:
        return "probe" in request.options

    def evaluate(self, model: Model, request: EvaluationRequest) -> Evaluated:
        if not request.path:
            raise UserError("--probe needs a labelled file or a folder of splits, in --data.")
        probe = linear.read(_data(request))
        facts: dict[str, Any] = {"training_examples": len(probe.train), "ignoring_the_text": probe.guessed()}
        return Evaluated(f"{probe.task.kind}_probe", _outcomes(probe, model, request), facts)


def _data(request: EvaluationRequest) -> ReadOptions:
    return dataclasses.replace(request.data, path=request.path or "")


def _outcomes(probe: Probe, model: Model, request: EvaluationRequest) -> Outcomes:
    baseline = open_baseline(request, probe.needs_head)
    own = probe.score(model, request.max_length)
    return Compared(own, probe.score(baseline, request.max_length)) if baseline else own
