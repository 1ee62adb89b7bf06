"""Added tokens: strings that are found in a text before it is split, and are then one token each."""

import dataclasses
from collections.abc import Mapping
from typing import Any


@dataclasses.dataclass(frozen=True)
class AddedToken:
    """The fields are those of tokenizer.json."""

    id: int
    content: str
    single_word: bool = False  # Whether it is passed over inside a word.
    lstrip: bool = False  # Whether it swallows the spaces before it.
    rstrip: bool = False
    normalized: bool = False  # Whether it is sought in the normalised text.
    special: bool = True  # Whether it stands for no text.

    @classmethod
    def from_json(cls, piece_id: int, fields: Mapping[str, Any]) -> "AddedToken":
        special = bool(fields.get("special", False))
        return cls(
            int(piece_id),
            str(fields["content"]),
            single_word=bool(fields.get("single_word", False)),
            lstrip=bool(fields.get("lstrip", False)),
            rstrip=bool(fields.get("rstrip", False)),
            normalized=bool(fields.get("normalized", not special)),
            special=special,
        )

    def to_json(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def options(self) -> dict[str, Any]:
        """The fields without the id, as `tokenizers.AddedToken` and tokenizer_config.json take them."""
        fields = self.to_json()
        del fields["id"]
        return fields
