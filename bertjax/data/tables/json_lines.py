"""Rows from JSON lines, or from a JSON list of objects."""

import io
from collections.abc import Iterable, Iterator
from typing import Any

from bertjax.data.tables.row import Header, Row
from bertjax.data.tables.source import TableSource, read_whole
from bertjax.errors import UserError
from bertjax.system import files

_BESIDE_DATA = {"data", "schema", "columns", "index", "version"}  # The keys of pandas' layouts, and of SQuAD's.
_HEADERS_KEPT = 1024
_LOOK_AHEAD = 1 << 22  # Characters. One document may be a single line of any length, as SQuAD's files are.


def read(source: TableSource, encoding: str) -> Iterator[Row]:
    if not is_one_document(source, encoding):
        with files.open_bytes(source.location) as stream:
            yield from of_lines(files.decode_lines(stream, str(source), encoding), str(source))
        return
    records = _listed(document(source, encoding), source)
    yield from rows((f"{source}, record {number}", record) for number, record in enumerate(records, 1))


def of_lines(lines: Iterable[tuple[int, str]], name: str, advice: str = "") -> Iterator[Row]:
    return rows((f"{name}, line {number}", record) for number, record in files.parse_json_lines(lines, name, advice))


def document(source: TableSource, encoding: str) -> Any:
    """Returns the one value that a JSON file holds."""
    try:
        text = read_whole(source.location).decode(encoding)
    except (UnicodeError, LookupError) as error:
        raise UserError(
            f"{source} is not {encoding} text ({error}). Save it as UTF-8, or name its encoding (data.encoding, "
            "--encoding)."
        ) from error
    return files.parse_json(text.removeprefix("\ufeff"), str(source))


def rows(records: Iterable[tuple[str, Any]]) -> Iterator[Row]:
    """Yields a row for each (where, object). Objects that have the same keys share a header."""
    headers: dict[tuple[str, ...], Header] = {}
    for where, record in records:
        if not isinstance(record, dict):
            raise UserError(f"{where}, is not a JSON object.")
        keys = tuple(record)
        if keys not in headers:
            if len(headers) == _HEADERS_KEPT:
                headers.clear()
            headers[keys] = Header(keys, where=f"{where},")
        yield Row(where, headers[keys], list(record.values()))


def is_one_document(source: TableSource, encoding: str) -> bool:
    """A file called .json may hold either that or JSON lines, which begin with a whole object and then another."""
    if source.suffix != ".json":
        return False
    with files.open_bytes(source.location) as stream:
        try:
            start = io.TextIOWrapper(stream, encoding, errors="replace").read(_LOOK_AHEAD)
        except (LookupError, UnicodeError):  # Reading it will say what is wrong.
            return True
    first, _, rest = start.removeprefix("\ufeff").strip().partition("\n")
    if not first:
        return False
    return not (first.startswith("{") and first.rstrip().endswith("}") and rest.lstrip().startswith("{"))


def _listed(content: Any, source: TableSource) -> list[Any]:
    """The document itself, or its list "data", as pandas writes a table; or else it is the only record."""
    if isinstance(content, dict):
        data = content.get("data")
        if isinstance(data, list) and (content.keys() <= _BESIDE_DATA or (data and isinstance(data[0], dict))):
            content = data
        elif not content or not all(isinstance(value, dict) for value in content.values()):
            return [content]
    if not isinstance(content, list) or (content and isinstance(content[0], list)):
        raise UserError(
            f"{source} should hold a JSON list of objects, or one object a line. From pandas, write it with "
            'to_json(FILE, orient="records").'
        )
    return content
