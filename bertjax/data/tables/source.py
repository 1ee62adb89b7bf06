"""Where a table is, how the user wants it read, and how much it may unpack to."""

import dataclasses
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files

OTHER_SPREADSHEETS = (".xls", ".xlsb", ".ods", ".numbers")  # Known only so that they are refused by name.
FORMATS = {  # By a file's suffix.
    ".csv": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    **dict.fromkeys((".xlsx", ".xlsm", *OTHER_SPREADSHEETS), "xlsx"),
}
SAVED_DATASET = "state.json"  # `datasets` puts this in the folder of each split that it saves.

# What is held in memory at once may pass one of these, but not both. Text packs to about a quarter of its size.
MAX_UNPACKED_BYTES = 1 << 27
MAX_RATIO = 100
_READ_BYTES = 1 << 20


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The `data.*` keys of fine-tuning. A key that names a column may list several names, of which one is used."""

    path: str = ""  # A folder, one training file, or tfds:NAME[@DATA_DIR].
    train: str = ""  # Files in that folder, or TFDS splits. Empty finds them by name.
    dev: str = ""
    test: str = ""
    prefer: str = ""  # Of several names that could be one split, take the one that contains this.
    extra: str = ""  # More files to score or predict, if they exist. Each is reported under its own name.
    unlabelled: str = ""  # Texts for a teacher to label: a table, or a text on each line.
    layout: str = "auto"  # Of an embedder's corpus, as in pre-training.
    store: str = ""  # For that corpus's tokens. Empty is a folder in the workdir.
    encoding: str = "utf-8"
    text: str = "text"
    text_pair: str = ""  # Empty takes a column called text_pair if there is one, and "none" never does.
    choices: str = "choices,endings,choice,ending"  # A list in JSON, or numbered columns: ending0, ending1, ...
    negatives: str = ""  # For search: all the columns that hold negatives. Empty takes those with the usual names.
    label: str = "label"
    labels: str = ""  # The classes in order. Empty takes them from the training set.
    columns: str = ""  # The layout of a file that has no header.
    header_row: int = 0  # Counted from 1. With 0 it is the row that names the text's column.
    decimal_comma: bool = False  # Only needed when every score could be read either way, as 1,250 can.
    skip_bad_rows: bool = False  # Skip rows with too many or too few cells, with a warning, instead of stopping.
    skip_unlabelled: bool = False  # Likewise for rows that have no label.
    label_separator: str = ""  # Between several labels in one cell. Empty takes any of ; | and the comma.
    sheet: str = ""  # Of a workbook. Empty takes the one that has the text's column.
    word_column: int = 0  # In CoNLL's format, counted from 1. With 0 it is the first, or the one after the numbers.
    tag_column: int = 0  # With 0 it is the last.


@dataclasses.dataclass(frozen=True)
class TableSource:
    location: str  # A file, the folder of a saved dataset, or tfds:NAME.
    tfds_split: str = ""
    shown_as: str = ""  # What messages call it, if `location` is only a copy.
    suffix_given: str = ""  # Its format, such as ".csv", if its name does not say.

    def __str__(self) -> str:
        if self.tfds_split:
            return f"{self.location} ({self.tfds_split})"
        return self.shown_as or self.location

    @property
    def suffix(self) -> str:
        return self.suffix_given or files.suffix(self.location)

    @property
    def format(self) -> str:
        """One of the values of `FORMATS`, or "" if its name does not say."""
        return "arrow" if not self.suffix_given and is_saved_dataset(self.location) else FORMATS.get(self.suffix, "")


def names(value: str) -> list[str]:
    """The entries of a comma-separated config value."""
    return [name.strip() for name in value.split(",") if name.strip()]


def is_saved_dataset(location: files.PathLike) -> bool:
    folder = files.path(location)
    return folder.is_dir() and (folder / SAVED_DATASET).exists()


def saved_files(folder: files.Path) -> list[str]:
    """Returns the names of the data files of a split that `datasets` saved. Its caches lie beside them."""
    try:
        return [entry["filename"] for entry in files.read_json(folder / SAVED_DATASET)["_data_files"]]
    except (KeyError, TypeError) as error:
        raise UserError(f"{folder} is not as `save_to_disk` leaves a data set. Name its .arrow files.") from error


def check_unpacked(name: object, packed_bytes: int, unpacked_bytes: int) -> None:
    if unpacked_bytes > max(MAX_UNPACKED_BYTES, MAX_RATIO * packed_bytes):
        raise UserError(
            f"{name} unpacks to more than {MAX_UNPACKED_BYTES >> 20} MiB and more than {MAX_RATIO} times its size, "
            "which is over the limit. If it is sound, save it as CSV or JSON lines, which are read a row at a time."
        )


def check_text(where: object, text: str) -> None:
    """A cell of any format has the limit that a line has."""
    if len(text) > files.MAX_LINE_CHARACTERS:
        raise UserError(f"{where} has a text that is over the limit of {files.MAX_LINE_CHARACTERS:,} characters.")


def check_parquet(name: object, metadata: Any) -> None:
    """Refuses a Parquet file by the sizes that its footer states, before any of it is unpacked."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            check_unpacked(name, column.total_compressed_size, column.total_uncompressed_size)


def read_whole(file: files.PathLike) -> bytes:
    """Returns a file's content, decompressed if its name says so."""
    with files.open_bytes(file) as stream:
        if not files.is_compressed(file):
            return stream.read()
        packed_bytes = files.path(file).stat().length
        pieces, unpacked_bytes = [], 0
        while piece := stream.read(_READ_BYTES):
            pieces.append(piece)
            unpacked_bytes += len(piece)
            check_unpacked(file, packed_bytes, unpacked_bytes)
    return b"".join(pieces)
