"""What a task or an objective in your own config file is made of. docs/guides/jax.md shows both."""

from collections.abc import Iterator

from bertjax import objectives, tasks
from bertjax.data import tables
from bertjax.data.tables.output import ResultColumn
from bertjax.data.tables.row import Row
from bertjax.data.tables.source import ReadOptions, TableSource
from bertjax.errors import UserError
from bertjax.model.config import Head
from bertjax.model.task_heads import membership
from bertjax.objectives.base import Objective
from bertjax.objectives.masked_lm import MaskedLM
from bertjax.tasks.batches import NO_TAG, Item, Tags
from bertjax.tasks.search.searchers import VectorSearcher
from bertjax.tasks.search.task import SearchTask
from bertjax.tasks.task import Task, TaskSettings, Text
from bertjax.training.loss import Loss, Sum, cross_entropy

__all__ = [
    "NO_TAG",
    "Head",
    "Item",
    "Loss",
    "MaskedLM",
    "Objective",
    "ResultColumn",
    "SearchTask",
    "Sum",
    "Tags",
    "Task",
    "TaskSettings",
    "Text",
    "VectorSearcher",
    "cross_entropy",
    "membership",
    "read_table",
    "register",
]


def register(own: type[Task] | type[Objective]) -> str:
    """Makes a task or an objective known to bertjax. Returns its name, for `defaults(...)` or `config.objective`."""
    if isinstance(own, type) and issubclass(own, Objective):
        objectives.register(own)
        return own.name
    if not (isinstance(own, type) and issubclass(own, Task)):
        raise UserError(f"register takes a subclass of Task or of Objective, and this is {own!r:.60}.")
    if missing := sorted(own.__abstractmethods__):
        raise UserError(f"{own.__name__} lacks the methods {', '.join(missing)}.")
    tasks.register(own())
    return own.kind


def read_table(source: TableSource, data: ReadOptions) -> Iterator[Row]:
    """Yields a table's rows. Refuses one that lacks the column which `data.text_pair` names."""
    for row in tables.read(source, data):
        if data.text_pair and tables.pair_column(data) and not row.has(data.text_pair):
            row.text(data.text_pair, "data.text_pair")  # It raises the usual error.
        yield row
