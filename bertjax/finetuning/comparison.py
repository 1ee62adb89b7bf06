"""Whether fine-tuning was worth it: a run's score beside that of its best baseline, on the same examples."""

from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.finetuning.simple_models import FROZEN_MODEL, TF_IDF
from bertjax.tasks import outcomes
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.search.pair_files import Lone
from bertjax.tasks.search.searchers import BM25_NAME
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import GUESS, INITIAL_MODEL, Task

ROUNDING = 1e-6  # Two dev scores that are this close are the same.
TITLES = {GUESS: "a guess", TF_IDF: "TF-IDF", FROZEN_MODEL: "the frozen model"}
_MADE_UP = (
    "The dev queries are made up from the documents, so they flatter this model and prove little. Only "
    "real ones can show that it helped: give 50 or more with their passages as --config.data.dev=FILE."
)
BySplit = Mapping[str, Sequence[Prediction]]


def verdict(task: Task, data: Splits, metric: str, own: BySplit, others: Mapping[str, BySplit]) -> dict[str, Any]:
    """Returns the comparison on the test set if that has labels, and else on dev, with a `sentence` that states it."""
    split = "test" if "test" in data.cases and data.has_labels("test") else "dev"
    cases = data.scored(split, data.cases[split])

    def compared(found: BySplit) -> outcomes.Outcomes:
        return task.compare(cases, data.scored(split, found[split]), data.labels)

    baselines = {name: compared(others[name]) for name in TITLES if name in others}
    scores = {name: each.scores()[metric] for name, each in baselines.items()}
    best = max(scores, key=scores.__getitem__)
    both = outcomes.Compared(compared(own), baselines[best])
    intervals = outcomes.bootstrap_intervals(both)
    score, interval, lead = both.scores()[metric], intervals[metric], intervals[f"{metric}_change"]

    where = "Out of fold" if split == "dev" and data.dev_is_train else f"On the {split} set"
    listed = ", ".join(f"{TITLES[name]} {each:.3f}" for name, each in scores.items())
    sentence = (
        f"{where}, {metric} is {score:.3f} ({outcomes.CONFIDENCE:.0%} interval {interval.low:.3f} to "
        f"{interval.high:.3f}), which is {_standing(lead)} {TITLES[best]} ({lead.low:+.3f} to {lead.high:+.3f}). "
        f"The baselines: {listed}."
    )
    return {
        "split": split,
        "metric": metric,
        "score": score,
        "interval": list(interval),
        "best_baseline": best,
        "lead": list(lead),
        "sentence": sentence,
    }


def search_verdict(
    task: Task, data: Splits, metric: str, own: BySplit, others: Mapping[str, BySplit], kept_start: bool
) -> dict[str, Any]:
    """Returns a search model's dev score beside the starting model's and BM25's, and a `sentence` that states it.

    `kept_start` says that the run exports the starting weights.
    """
    cases = data.scored("dev", data.cases["dev"])
    is_made_up = data.is_made_up or isinstance(cases[0], Lone)  # A lone text's query is its first half.

    def compared(found: BySplit) -> outcomes.Outcomes:
        return task.compare(cases, data.scored("dev", found["dev"]), data.labels)

    trained = compared(own)
    score, leads, scores, clauses = trained.scores()[metric], {}, {}, []
    for name, title in ((INITIAL_MODEL, "the starting model"), (BM25_NAME, "BM25")):
        if name in others:
            other = compared(others[name])
            scores[name] = other.scores()[metric]
            lead = leads[name] = outcomes.bootstrap_intervals(outcomes.Compared(trained, other))[f"{metric}_change"]
            clauses.append(f"{_standing(lead)} {title}'s {scores[name]:.3f} ({lead.low:+.3f} to {lead.high:+.3f})")

    sentences = [f"On dev, {metric} is {score:.3f}{': ' if clauses else ''}{', and '.join(clauses)}."]
    is_worse = INITIAL_MODEL in others and score < scores[INITIAL_MODEL] - ROUNDING
    if is_worse:
        sentences.append("This model is worse than the starting one, so use that as it is.")
    elif kept_start:
        sentences.append("Training did not help, so the model has the starting weights.")
    elif is_made_up:
        sentences.append(_MADE_UP)
    elif INITIAL_MODEL in leads:
        sentences.append("Training helped." if leads[INITIAL_MODEL].low > 0 else "Any gain may be luck.")
    return {
        "split": "dev",
        "metric": metric,
        "score": score,
        "leads": {name: list(lead) for name, lead in leads.items()},
        "made_up_queries": is_made_up,
        "worse_than_start": bool(is_worse),
        "sentence": " ".join(sentences),
    }


def _standing(lead: outcomes.Interval) -> str:
    return "ahead of" if lead.low > 0 else "behind" if lead.high < 0 else "level with"
