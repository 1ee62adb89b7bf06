"""The kinds of file that embedders and rerankers learn from, which are told apart by their columns.

Pairs have a query, a document that answers it (its *positive*), and any number that do not (*hard negatives*).
Scored pairs have two texts and a number that says how alike they are. Translations have a text and its
translation. Lone texts have nothing else.

A `data.*` key settles which column is which. Without one the usual names are looked for, and a file that could be read
in two ways is refused.
"""

import collections
import dataclasses
import functools
import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from bertjax.data import tables
from bertjax.data.labelled import squad
from bertjax.data.tables.header import WantedColumns
from bertjax.data.tables.row import Header, Row, as_list, as_text, column_key
from bertjax.data.tables.source import ReadOptions, TableSource, names
from bertjax.errors import UserError, printable, some
from bertjax.system import files
from bertjax.tasks.classification import SCORE, Classification
from bertjax.tasks.search.ranking import Collection
from bertjax.tasks.task import Text

_ADVICE = (
    "It needs the columns query and positive; or two texts and a score; or one column, text. Name other columns with "
    "--config.data.text=NAME and --config.data.text_pair=NAME."
)
Form = Literal["pairs", "squad", "translations", "scored", "lone", "lines"]
QUERY = "query,anchor,question"
POSITIVE = "positive,positives,pos"  # These names say that the row's two texts match.
NONE = "none"  # As `data.label` or `data.negatives`, it says that no column holds those.
# The `data.negatives` of a run that began before that key existed. Every column whose name begins with "negative" is
# one, and nothing is refused as ambiguous.
UNCHECKED = "(unchecked)"
YES_OR_NO = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_DOCUMENT = "document,passage,context,answer"
_FIRST = f"{QUERY},sentence1,question1,text1,text,sentence"
_SECOND = f"positive,positives,{_DOCUMENT},sentence2,question2,text2,text_pair,pos"
_TRANSLATION = "translation"
_SCORE = "score,label"

# These match a `column_key`, which has spaces for underscores.
_LIKE_A_NEGATIVE = re.compile(r"(hard )?(negative|negs?(?![a-z])).*")
_NEGATIVE = re.compile(r"(hard )?neg(ative)?s?( (text|doc|document|passage|context|answer|sentence)s?)?[ -]?\d*")
_ABOUT_A_TEXT = re.compile(r".*(?<![a-z])([dp]?ids?|idx|index|indices|scores?|ranks?)[ \d]*")
_LIKE_A_VERDICT = re.compile(r"label|score|similar|relevan|related|rating|grade|match|duplicate|paraphrase")
_BOTH_ANSWERS = ({"0", "1"}, {"0.0", "1.0"}, {"-1", "1"}, {"false", "true"}, {"no", "yes"})

log = logging.getLogger(__name__)


class Pair(NamedTuple):
    query: str
    label: str  # Its positive. A query that has several is in several pairs.
    negatives: tuple[str, ...] = ()
    where: str = ""


class Translation(Pair):
    """A pair whose query is a translation of its positive."""


class Lone(NamedTuple):
    text: str
    label: bool = True  # It needs none, but a case without one would count as unlabelled.
    where: str = ""


Case = Pair | Text | Lone  # A `Text` is a scored pair. All the cases of a file are of one kind.


def read(source: TableSource, data: ReadOptions) -> list[Any]:
    form = form_of(source, data)
    if form == "squad":
        return _without_contradictions(_from_squad(source, data))
    if form == "translations":
        as_pairs = dataclasses.replace(data, text=_TRANSLATION, text_pair=data.text, label=NONE)
        return [Translation(*pair) for pair in _from_table(source, as_pairs)]
    usual = with_usual_names(data)
    if form != "lines":
        refuse_ties(source, _first_row(source, data).header, data)
    if form == "scored":
        log.info("%s holds scored pairs. If its scores are not about likeness, set --config.data.label=none.", source)
        return _scored_pairs(source, usual)
    if form in ("lone", "lines"):
        log.info("%s holds lone texts, with no second text to match them.", source)
        return _lone_texts(source, usual, is_table=form == "lone")
    return _without_contradictions(list(_from_table(source, data)))


def form_of(source: TableSource, data: ReadOptions) -> Form:
    """Tells a file's form by its first row. Refuses a file that has none of the forms."""
    if source.suffix == ".txt" and not data.columns and data.text == ReadOptions.text:
        return "lines"
    usual = with_usual_names(data)
    first = _first_row(source, data)
    if first.has("paragraphs"):
        return "squad"
    if first.has(_TRANSLATION) and first.has(data.text) and not data.text_pair and not first.has(_SECOND):
        return "translations"

    found = f"{source} has the columns {some(first.header.written)}."
    if not first.has(usual.text):
        raise UserError(f"{found} {_ADVICE}")
    if first.has(usual.text_pair):
        return "scored" if has_scores(first, data) else "pairs"
    # With a misnamed second column, training on the queries alone would waste the run.
    if data.text_pair != tables.NO_PAIR and (data.text_pair or len(first.header.keys) > 1):
        raise UserError(f"{found} {_ADVICE} To learn from the one column alone, set --config.data.text_pair=none.")
    return "lone"


def lone_column(source: TableSource, data: ReadOptions) -> str:
    """Returns the column of a file that holds only documents, or "" if it holds pairs. It may have their ids too."""
    if not (source.format or source.tfds_split or data.columns):
        return data.text if _is_plain_text(source, data) else ""
    first, usual = _first_row(source, data), with_usual_names(data)
    has_only_text = first.has("text") and not first.has(f"{_SECOND},{_TRANSLATION}")
    if has_only_text and data.text == ReadOptions.text and not data.text_pair and not first.has(QUERY):
        usual = dataclasses.replace(usual, text="text")
    elif form_of(source, data) != "lone":
        return ""
    return first.header.written[first.header.places[first.header.find(usual.text)[0]]]


def _is_plain_text(source: TableSource, data: ReadOptions) -> bool:
    """A file whose name gives no format is a table of pairs if its first row says so."""
    try:
        form = form_of(source, data)
    except UserError:
        if data.text != ReadOptions.text or data.text_pair not in ("", tables.NO_PAIR):
            raise
        return True
    if form == "lone" and len(_first_row(source, data).header.keys) > 1:
        raise UserError(f"{source} is a table. To learn from its documents, give it a name that ends in .csv or .tsv.")
    return form in ("lone", "lines")


def positives_by_query(pairs: Sequence[Pair]) -> dict[str, set[str]]:
    """Returns each query's positives, in the order of the file."""
    found: dict[str, set[str]] = {}
    for pair in pairs:
        found.setdefault(pair.query, set()).add(pair.label)
    return found


def numbered_documents(pairs: Sequence[Pair]) -> dict[str, int]:
    """Numbers each distinct positive and negative, in the order of the file."""
    distinct = dict.fromkeys(text for pair in pairs for text in (pair.label, *pair.negatives))
    return {text: number for number, text in enumerate(distinct)}


def collection(pairs: Sequence[Pair]) -> Collection:
    """A search for each distinct query, among all the file's documents."""
    numbers = numbered_documents(pairs)
    by_query = positives_by_query(pairs)
    relevant = [{numbers[text]: 1.0 for text in sorted(positives)} for positives in by_query.values()]
    # Among paraphrases, one row's query may be another's document. Finding itself is no result.
    ruled_out = [[numbers[query]] if query in numbers and query not in by_query[query] else [] for query in by_query]
    return Collection(list(by_query), relevant, list(numbers), len(numbers), ruled_out)


def as_pairs(cases: Sequence[Any]) -> list[Pair]:
    """Returns cases as pairs. Of a lone text, the first half searches for its second half."""
    pairs = []
    for case in cases:
        if isinstance(case, Pair):
            pairs.append(case)
            continue
        words = case.text.split()
        parts, separator = (words, " ") if len(words) > 1 else (list(case.text), "")
        middle = len(parts) // 2
        pairs.append(Pair(separator.join(parts[:middle]), separator.join(parts[middle:]), where=case.where))
    return pairs


def first_text(case: Case) -> str:
    """Returns a case's first text, without the differences of case and spacing that would hide a repeat."""
    text = case.query if isinstance(case, Pair) else case.text
    return " ".join(text.casefold().split())


def check(splits: Mapping[str, Sequence[Case]]) -> None:
    """Refuses splits from which nothing could be learned, or whose scores would mean nothing."""
    for split, cases in splits.items():
        check_one(cases, f"the {split} set")
    train, dev = splits["train"], splits.get("dev", ())
    if not dev or not isinstance(dev[0], Pair):
        return
    trained_on = set(map(first_text, train))
    repeated = [case for case in dev if first_text(case) in trained_on]
    if 2 * len(repeated) > len(dev):  # Fewer get the warning that every task has.
        raise UserError(
            f"{len(repeated):,} of the {len(dev):,} dev queries are also in the training set, so their scores would "
            f"measure what the model has memorised. The first is {repeated[0].where}. Remove them from one of the "
            "files, or give only the training file, and a dev set is held out of it."
        )


def check_one(cases: Sequence[Any], name: str) -> None:
    """`name` is what a message calls them."""
    if len({case.label for case in cases}) == 1 and isinstance(cases[0], Pair):
        has_negatives = any(case.negatives for case in cases)
        if len(cases) > 1 or not has_negatives:
            raise UserError(
                f"Every positive in {name} is the same text, {printable(cases[0].label[:80])!r}, so there are no "
                "documents to tell apart. Check the column of positives, which --config.data.text_pair=NAME names."
            )
    if len({case.label for case in cases} - {None}) == 1 and isinstance(cases[0], Text):
        raise UserError(
            f"Every pair in {name} has the same score, so none can rank above another. If they all match, leave the "
            "scores out with --config.data.label=none."
        )
    if isinstance(cases[0], Lone) and len({case.text for case in cases}) == 1:
        raise UserError(f"Every text in {name} is the same, so there are no texts to tell apart.")


def with_usual_names(data: ReadOptions) -> ReadOptions:
    """Returns `data` with the usual names for each key that is not set, but for the columns that other keys name."""
    given = [data.text if data.text != ReadOptions.text else "", data.text_pair, data.negatives]
    taken = {column_key(name) for value in given for name in names(value)}

    def free(usual: str) -> str:
        return ",".join(name for name in names(usual) if column_key(name) not in taken)

    is_lone = data.text_pair == tables.NO_PAIR and data.negatives != UNCHECKED
    first = f"text,{_FIRST}" if is_lone else _FIRST
    return dataclasses.replace(
        data,
        text=free(first) if data.text == ReadOptions.text else data.text,
        text_pair=data.text_pair or free(_SECOND),
        label=_SCORE if data.label == ReadOptions.label else data.label,
    )


def has_scores(row: Row, data: ReadOptions) -> bool:
    """Whether a row with two texts is a scored pair. Beside a column called positive, only `data.label` makes it so."""
    if data.label not in (ReadOptions.label, NONE) and data.negatives != UNCHECKED:
        if not row.has(data.label):
            raise UserError(f"data.label names {data.label!r}, and {row.where}, has {some(row.header.written)}.")
        return True
    return row.has(with_usual_names(data).label) and not _says_positive(row.header, data)


def refuse_ties(source: TableSource, header: Header, data: ReadOptions) -> None:
    """Refuses a file in which two columns have an equal claim to one role."""
    if data.negatives == UNCHECKED:
        return
    usual = with_usual_names(data)
    firsts, seconds = header.find(usual.text), header.find(usual.text_pair)
    claims = {}
    if data.text == ReadOptions.text and firsts[:1] not in (["query"], ["text"]):
        claims["text"] = firsts
    if not data.text_pair and not header.find(POSITIVE):
        claims["text_pair"] = seconds
    if data.label == ReadOptions.label and seconds and not _says_positive(header, data):
        claims["label"] = header.find(usual.label)
    for key, found in claims.items():
        if len(found) > 1:
            raise UserError(
                f"{source} has the columns {some(found)}, and any of them could be data.{key}. Choose with "
                f"--config.data.{key}={found[0]}, or remove or rename the others."
            )
    if not data.text_pair and seconds[1:] == ["pos"] and seconds[0] not in names(POSITIVE):
        raise UserError(f"{source} has the columns {some(seconds)}. Name the positives with --config.data.text_pair.")


def negative_columns(source: TableSource, header: Header, data: ReadOptions) -> list[str]:
    """Returns the keys of the columns that hold negatives. A dev set may lack all those that `data.negatives` names."""
    if data.negatives == NONE:
        return []
    if data.negatives == UNCHECKED:
        return [key for key in header.keys if key.startswith("negative")]
    if data.negatives:
        return header.find(data.negatives)

    usual = with_usual_names(data)
    taken = header.find(usual.text)[:1] + header.find(usual.text_pair)[:1]
    candidates = [key for key in header.keys if _LIKE_A_NEGATIVE.fullmatch(key) and key not in taken]
    candidates = [key for key in candidates if not _ABOUT_A_TEXT.fullmatch(key)]
    if unclear := [header.written[header.places[key]] for key in candidates if not _NEGATIVE.fullmatch(key)]:
        raise UserError(
            f"{source} has the column {unclear[0]!r}, which may or may not hold negatives. List the columns that do "
            f"with --config.data.negatives=A,B, or set that to {NONE}."
        )
    return candidates


def checked_as_matches(source: TableSource, rows: Iterable[Row], data: ReadOptions) -> Iterator[Row]:
    """Passes on rows that are read as matching pairs. Refuses them at the end if a column says that some are not."""
    headers: dict[Header, None] = {}
    seen: dict[str, set[str]] = collections.defaultdict(set)  # Up to three of each unused column's values.
    for row in rows:
        yield row
        headers[row.header] = None
        for key, value in zip(row.header.keys, row.values, strict=True):
            if key not in row.header.fetched and len(seen[key]) < 3 and (text := as_text(value).strip()):
                seen[key].add(text.casefold())
    if data.negatives == UNCHECKED:
        return
    _refuse_misspelt_negatives(source, headers, data)
    if data.label == NONE:
        return
    for header in headers:
        for key, name in zip(header.keys, header.written, strict=True):
            is_yes_or_no = seen[key] in _BOTH_ANSWERS and not re.fullmatch(r"|unnamed.*|.*(id|idx|index)", key)
            is_named_so = len(seen[key]) > 1 and bool(_LIKE_A_VERDICT.search(key))
            if (is_yes_or_no and is_named_so) if _says_positive(header, data) else (is_yes_or_no or is_named_so):
                raise UserError(
                    f"The column {name!r} of {source} may say that some pairs do not match. To learn from it, set "
                    f"--config.data.label={name}. If every row is a match, set --config.data.label={NONE}."
                )


def _first_row(source: TableSource, data: ReadOptions) -> Row:
    wanted = WantedColumns(_wanted(with_usual_names(data)), listed=data.columns, advice=_ADVICE)
    first = next(tables.rows(source, data, wanted, quiet=True), None)
    if first is None:
        raise UserError(f"{source} has no examples.")
    return first


def _wanted(usual: ReadOptions) -> tuple[str, ...]:
    return (usual.text, usual.text_pair)


def _scored_pairs(source: TableSource, usual: ReadOptions) -> list[Text]:
    """A score is a number, or else yes or no in every row."""
    if as_text(_first_row(source, usual).get(usual.label)).strip().casefold() not in YES_OR_NO:
        return Classification().read(source, dataclasses.replace(usual, labels=SCORE))
    scored = []
    for case in Classification().read(source, dataclasses.replace(usual, labels="")):
        score = YES_OR_NO.get(str(case.label).casefold())
        if score is None and case.label is not None:
            raise UserError(f"{case.where}, has the score {case.label!r}, where the first row has a yes or a no.")
        scored.append(case._replace(label=score))
    return scored


def _from_table(source: TableSource, data: ReadOptions) -> Iterator[Pair]:
    usual = with_usual_names(data)
    negative_keys = functools.cache(lambda header: negative_columns(source, header, data))
    skipped = []
    for row in checked_as_matches(source, tables.read(source, usual, _wanted(usual), _ADVICE), data):
        query = row.text(usual.text, "data.text").strip()
        positives = _texts(row.get(usual.text_pair), row.where)
        keys = negative_keys(row.header)
        row.header.fetched.update(keys)
        cells = [cell for key, cell in zip(row.header.keys, row.values, strict=True) if key in keys]
        negatives = [text for cell in cells for text in _texts(cell, row.where)]
        if query and positives:
            yield from (Pair(query, positive, tuple(negatives), row.where) for positive in positives)
        elif data.skip_bad_rows:
            skipped.append(row.where)
        else:
            raise UserError(
                f"{row.where}, has no {'positive' if query else 'query'}. Fill it in, or skip such rows with "
                "--config.data.skip_bad_rows=True."
            )
    if skipped:
        log.warning("Skipped %d row(s) without a query or a positive. The first is %s.", len(skipped), skipped[0])


def _texts(cell: Any, where: str) -> list[str]:
    """A cell has one text, none, or a list of them."""
    listed = as_list(cell)
    if listed is None or (isinstance(cell, str) and not all(isinstance(value, str) for value in listed)):
        listed = [cell]  # A document such as "[1, 2]" is a text.
    if any(isinstance(value, list | dict) for value in listed):
        raise UserError(
            f"{where}, has a nested list or an object for a document. It should be text, or a list of texts."
        )
    texts = [as_text(value).strip() for value in listed]
    return [text for text in texts if text]


def _from_squad(source: TableSource, data: ReadOptions) -> list[Pair]:
    """A question's positive is its paragraph."""
    questions = squad.read(source, data)
    answered = [question for question in questions if question.label != ()]
    if len(answered) < len(questions):
        count = len(questions) - len(answered)
        log.info("%s: %d question(s) are not answered by their paragraph, and are left out.", source, count)
    return [Pair(case.question.strip(), case.context.strip(), where=case.where) for case in answered]


def _lone_texts(source: TableSource, usual: ReadOptions, is_table: bool) -> list[Lone]:
    if is_table:
        rows = tables.read(source, usual, [usual.text], _ADVICE)
        cases = [Lone(row.text(usual.text, "data.text").strip(), where=row.where) for row in rows]
    else:
        lines = files.read_lines(source.location, usual.encoding)
        cases = [Lone(line.strip(), where=f"{source}, line {number}") for number, line in lines]
    filled = [case for case in cases if case.text]
    if is_table and len(filled) < len(cases):
        log.warning("%s: %d empty text(s) are left out.", source, len(cases) - len(filled))
    return filled


def _without_contradictions(pairs: list[Pair]) -> list[Pair]:
    """Takes away each negative that the file also gives as a positive of the same query."""
    positives = positives_by_query(pairs)
    contradicted = [pair for pair in pairs if positives[pair.query].intersection(pair.negatives)]
    if not contradicted:
        return pairs
    log.warning(
        "%d row(s) have a negative that is also a positive of their query, and counts only as that. The first is %s.",
        *(len(contradicted), contradicted[0].where),
    )
    return [
        pair._replace(negatives=tuple(text for text in pair.negatives if text not in positives[pair.query]))
        for pair in pairs
    ]


def _refuse_misspelt_negatives(source: TableSource, headers: Iterable[Header], data: ReadOptions) -> None:
    found = {key for header in headers for key in header.find(data.negatives)}
    missing = [name for name in names(data.negatives) if column_key(name) not in found]
    if found and missing and column_key(data.negatives) not in found:
        raise UserError(f"data.negatives names {missing[0]!r}, and {source} has no such column.")


def _says_positive(header: Header, data: ReadOptions) -> bool:
    return bool(header.find("positive,positives" if data.negatives == UNCHECKED else POSITIVE))
