"""What a model can be fine-tuned for and asked to do. `task.py` says what a task provides, and this lists them."""

from collections.abc import Collection

from bertjax.errors import UserError
from bertjax.interop.bundle import Bundle
from bertjax.tasks import choice, classification, pretrained, span, tagging
from bertjax.tasks.predicting import InferenceTask
from bertjax.tasks.search import embedding, reranking, vectors
from bertjax.tasks.task import Task, TaskSettings, from_fields

_OURS: tuple[Task, ...] = (
    classification.Classification(),
    span.SpanAnswers(),
    choice.MultipleChoice(),
    tagging.Tagging(),
    embedding.Embedder(),
    reranking.Reranker(),
)
# Those that are not trained. The last two run what `Embedder` and `Reranker` save.
_INFERENCE_ONLY = (
    pretrained.Tokens(),
    pretrained.FillMask(),
    pretrained.NextSentence(),
    pretrained.Features(),
    vectors.Embed(),
    reranking.Rerank(),
)
TASKS: dict[str, Task] = {task.kind: task for task in _OURS}


def register(task: Task) -> None:
    """Adds a user's task, or replaces an earlier one of the same kind."""
    kind, own = getattr(task, "kind", ""), type(task)
    taken = {ours.kind for ours in _OURS} | {ours.name for ours in (*_OURS, *_INFERENCE_ONLY)}
    if not kind or kind in taken:
        raise UserError(
            f'{own.__name__} needs a kind of its own, as in kind = "spans". bertjax has {", ".join(sorted(taken))}.'
        )
    if own.score is Task.score and own.compare is Task.compare:
        raise UserError(f"{own.__name__} needs a method `score`, which returns its metrics for some predictions.")
    if not task.name or task.name in taken:  # A subclass of one of ours has that one's name.
        task.name = kind
    TASKS[kind] = task


def find(kind: str) -> Task:
    if kind not in TASKS:
        raise UserError(
            f"task.kind={kind!r} is not one of {', '.join(TASKS)}. If a config file of yours defines it, name that "
            "with --config FILE, or in Python run bertjax.config.load(FILE) first."
        )
    return TASKS[kind]


def of_model(bundle: Bundle) -> Task:
    """Returns the task that a fine-tuned model's head does."""
    if bundle.task is None:
        raise UserError("This model has no fine-tuned head.")
    task = find(bundle.task.kind)
    return task.variant(from_fields(task.settings_class, bundle.task.settings, max_length=TaskSettings.max_length))


def by_name() -> dict[str, InferenceTask]:
    """Returns all the values of `predict --task`."""
    return {task.name: task for task in (*TASKS.values(), *_INFERENCE_ONLY)}


def named(name: str) -> InferenceTask:
    if name not in by_name():
        raise UserError(f"{name!r} is not a task. Choose from {', '.join(by_name())}.")
    return by_name()[name]


def default_name(bundle: Bundle, parts: Collection[str]) -> str:
    """Returns the name of the task that a model with these top-level parameters does unless it is asked for another."""
    if bundle.task:
        return find(bundle.task.kind).name
    can_fill = "masked_lm" in parts and not bundle.config.causal and not bundle.embedding
    return pretrained.FillMask.name if can_fill else vectors.Embed.name
