"""Whether fine-tuning was worth it: a run's score beside that of its best baseline, on the same examples."""

from collections.abc import Mapping, Sequence
from typing import Any

from bertjax.finetuning.simple_models import FROZEN_MODEL, TF_IDF
from bertjax.tasks import outcomes
from bertjax.tasks.predicting import Prediction
from bertjax.tasks.splits import Splits
from bertjax.tasks.task import GUESS, Task

TITLES = {GUESS: "a guess", TF_IDF: "TF-IDF", FROZEN_MODEL: "the frozen model"}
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

    standing = "ahead of" if lead.low > 0 else "behind" if lead.high < 0 else "level with"
    where = "Out of fold" if split == "dev" and data.dev_is_train else f"On the {split} set"
    listed = ", ".join(f"{TITLES[name]} {each:.3f}" for name, each in scores.items())
    sentence = (
        f"{where}, {metric} is {score:.3f} ({outcomes.CONFIDENCE:.0%} interval {interval.low:.3f} to "
        f"{interval.high:.3f}), which is {standing} {TITLES[best]} ({lead.low:+.3f} to {lead.high:+.3f}). "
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
