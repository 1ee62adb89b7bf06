"""Entities, and the tags that mark their words."""

import re
from collections.abc import Sequence
from typing import NamedTuple

OUTSIDE = "O"

_TAG = re.compile(r"([BIESLU])-(\S+)")


class Entity(NamedTuple):
    type: str
    start: int
    end: int  # One past its last word.


def is_tag(text: str) -> bool:
    return text == OUTSIDE or bool(_TAG.fullmatch(text))


def entities(tags: Sequence[str]) -> list[Entity]:
    """The entities in IOB1, IOB2, BIOES or BILOU tags, read as conlleval does. A bare type counts as I-TYPE."""
    found: list[Entity] = []
    open_type = None  # Of the entity that the next word may continue.
    for index, tag in enumerate(tags):
        if tag == OUTSIDE:
            open_type = None
            continue
        match = _TAG.fullmatch(tag)
        prefix, kind = match.groups() if match else ("I", tag)
        if kind == open_type and prefix in "IEL":
            found[-1] = found[-1]._replace(end=index + 1)
        else:
            found.append(Entity(kind, index, index + 1))
        open_type = kind if prefix in "BI" else None
    return found


def as_iob2(tags: Sequence[str]) -> tuple[str, ...]:
    result = [OUTSIDE] * len(tags)
    for entity in entities(tags):
        for index in range(entity.start, entity.end):
            prefix = "B" if index == entity.start else "I"
            result[index] = f"{prefix}-{entity.type}"
    return tuple(result)
