"""The settings that transformers keeps beside a vocabulary, as far as every kind of tokenizer shares them.

A setting is followed, or refused by name, or changes no id.
"""

import contextlib
import dataclasses
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import tokenizer_file
from bertjax.text.tokenizer import AddedToken, SpecialTokens, Tokenizer
from bertjax.text.tokenizer_file import Json, Unusable

SETTINGS = "tokenizer_config.json"
SPECIAL = "special_tokens_map.json"
ADDED = "added_tokens.json"
MODEL_CONFIG = "config.json"

GENERIC_CLASS = "PreTrainedTokenizerFast"  # Does just what tokenizer.json says.
GENERIC_CLASSES = ("", "PreTrainedTokenizer", "TokenizersBackend")

_CLASS_OF_MODEL_TYPE = {
    "albert": "AlbertTokenizer",
    "bert": "BertTokenizer",
    "camembert": "CamembertTokenizer",
    "deberta-v2": "DebertaV2Tokenizer",
    "distilbert": "BertTokenizer",
    "electra": "BertTokenizer",
    "gte": "XLMRobertaTokenizer",
    "mpnet": "MPNetTokenizer",
    "nomic_bert": "BertTokenizer",
    "roberta": "RobertaTokenizer",
    "xlm-roberta": "XLMRobertaTokenizer",
}

# In the order in which transformers gives ids to those that a vocabulary lacks.
_TOKEN_KEYS = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
_TOKEN_LIST_KEYS = ("additional_special_tokens", "extra_special_tokens")
_CARRIED_KEYS = ("clean_up_tokenization_spaces", "never_split", "padding_side", "split_special_tokens")

# Each key's one value that bertjax can follow. A missing or empty setting means the same.
_ONLY_VALUES: dict[str, Any] = {
    "do_basic_tokenize": True,
    "do_word_tokenize": True,
    "do_subword_tokenize": True,
    "word_tokenizer_type": "basic",
    "subword_tokenizer_type": "wordpiece",
    "truncation_side": "right",
    "fix_mistral_regex": False,
    "fast_tokenizer_files": None,
    "gguf_file": None,
    "init_inputs": None,
}
_RESERVED_POSITIONS = 2  # RoBERTa's table has that many rows more than its longest input.
_HUB_CACHE = re.compile(r".*/models--([^/]+)/snapshots/[^/]+")
_WAY_OUT = (
    "Run the model with transformers, or learn a vocabulary for a new one with "
    "`bertjax vocab --corpus CORPUS --size N --output DIR`."
)


@dataclasses.dataclass(frozen=True)
class Folder:
    """The content of the JSON files beside a vocabulary. That of a missing file is empty."""

    path: files.Path
    full: Json = dataclasses.field(default_factory=dict)  # tokenizer.json
    settings: Json = dataclasses.field(default_factory=dict)
    added_ids: Json = dataclasses.field(default_factory=dict)
    model_config: Json = dataclasses.field(default_factory=dict)

    @classmethod
    def read(cls, path: files.Path, with_full: bool = True) -> "Folder":
        """Reads the files, and refuses the settings that no kind of tokenizer can follow."""
        settings = _read_object(path / SETTINGS)
        added_ids = {}
        if "added_tokens_decoder" not in settings:  # Which replaced these two files.
            special = _read_object(path / SPECIAL)
            settings |= {key: value for key, value in special.items() if value}
            added_ids = _read_object(path / ADDED)
        full = _read_object(path / tokenizer_file.NAME) if with_full else {}
        folder = cls(path, full, settings, added_ids, _read_object(path / MODEL_CONFIG))
        folder._check_settings()
        return folder

    @property
    def name(self) -> str:
        return shown(self.path)

    @property
    def has_model(self) -> bool:
        """Whether weights depend on the ids, so that nothing may be guessed."""
        return "model_type" in self.model_config

    @property
    def stated_class(self) -> str:
        """The tokenizer's class in transformers, or "" if no file names it."""
        stated = self.settings.get("tokenizer_class") or self.model_config.get("tokenizer_class") or ""
        return stated.removesuffix("Fast")

    @property
    def tokenizer_class(self) -> str:
        """The stated class, or else the one that transformers takes for this type of model."""
        return self.stated_class or _CLASS_OF_MODEL_TYPE.get(self.model_config.get("model_type", ""), "")

    def check_class(self, known: Collection[str], algorithm: str) -> None:
        """Refuses an unknown tokenizer class, which may have rules that no file describes."""
        if self.stated_class not in (*GENERIC_CLASSES, *known):
            raise Unusable(f"a {algorithm} vocabulary with tokenizer_class={self.stated_class}")

    def special_tokens(self, defaults: SpecialTokens, pieces: Collection[str] | None = None) -> SpecialTokens:
        """The tokens that the settings name, or else the defaults. With `pieces`, only names among them count."""
        stated = {}
        for role in SpecialTokens._fields:
            token = _content(self.settings.get(f"{role}_token"))
            if token and (pieces is None or token in pieces):
                stated[role] = token
        return defaults._replace(**stated)

    def named_tokens(self) -> dict[str, Json]:
        """Returns every token that the settings call special, and the fields that they give it."""
        other_keys = [key for key in self.settings if key.endswith("_token") and key not in _TOKEN_KEYS]
        values = [self.settings.get(key) for key in (*_TOKEN_KEYS, *other_keys)] + self._listed_tokens()
        named: dict[str, Json] = {}
        for value in values:
            if token := _content(value):
                fields = value if isinstance(value, dict) else {"content": token}
                named.setdefault(token, fields | {"special": True})
        return named

    def added_tokens(self) -> list[AddedToken]:
        """Returns the added tokens in the order of their ids. Where files disagree, it follows transformers."""
        named = self.named_tokens()
        by_id = {}
        for token, piece_id in self.added_ids.items():
            by_id[piece_id] = {"content": token}
        for fields in self.full.get("added_tokens") or []:
            by_id[fields["id"]] = fields
        for piece_id, fields in (self.settings.get("added_tokens_decoder") or {}).items():
            by_id[int(piece_id)] = fields
        tokens = []
        for piece_id, fields in sorted(by_id.items()):
            if fields["content"] in named:
                fields = fields | {"special": True}
            tokens.append(AddedToken.from_json(piece_id, fields))
        return tokens

    def carried(self, pieces: Collection[str]) -> Json:
        """The settings that an export repeats: `Tokenizer.carried`."""
        settings = self.settings
        carried = {key: settings[key] for key in _CARRIED_KEYS if settings.get(key) is not None}
        for key, value in settings.items():
            is_role = key.removesuffix("_token") in SpecialTokens._fields
            if key.endswith("_token") and not is_role and _content(value) in pieces:
                carried[key] = _content(value)
        if listed := [token for token in map(_content, self._listed_tokens()) if token in pieces]:
            carried["additional_special_tokens"] = list(dict.fromkeys(listed))

        # These two say something only where they ask for less than the model can take.
        limit = settings.get("model_max_length", settings.get("max_len"))
        positions = self.model_config.get("max_position_embeddings")
        if isinstance(limit, int) and isinstance(positions, int) and 0 < limit < positions - _RESERVED_POSITIONS:
            carried["model_max_length"] = limit
        inputs = settings.get("model_input_names")
        if inputs and "token_type_ids" not in inputs and (self.model_config.get("type_vocab_size") or 0) > 1:
            carried["model_input_names"] = inputs
        return carried

    def _listed_tokens(self) -> list[Any]:
        listed: list[Any] = []
        for key in _TOKEN_LIST_KEYS:
            tokens = self.settings.get(key) or []
            listed += tokens.values() if isinstance(tokens, dict) else tokens
        return listed

    def _check_settings(self) -> None:
        for key, only_value in _ONLY_VALUES.items():
            value = self.settings.get(key)
            if value not in (None, "", [], only_value):
                raise Unusable(f"{key}={value} in {SETTINGS}")
        code = self.settings.get("auto_map")
        if code and (isinstance(code, list) or "AutoTokenizer" in code):
            raise Unusable(f"a tokenizer with code of its own (auto_map in {SETTINGS})")
        truncation = self.full.get("truncation") or {}
        if truncation.get("direction") == "Left" and "truncation_side" not in self.settings:
            raise Unusable(f"truncation from the left in {tokenizer_file.NAME}")


def write_settings(
    tokenizer: Tokenizer, special: SpecialTokens, own: Json, folder: files.Path, max_length: int | None, types: bool
) -> None:
    """Writes tokenizer_config.json. `own` has the class and its keys, and `types` is whether the model reads them."""
    inputs = ["input_ids", "token_type_ids", "attention_mask"] if types else ["input_ids", "attention_mask"]
    settings = {**own, "model_input_names": inputs, **tokenizer.carried}
    for role, token in special._asdict().items():
        settings[f"{role}_token"] = token
    if limits := [limit for limit in (max_length, tokenizer.max_length) if limit]:
        settings["model_max_length"] = min(limits)
    files.write_json(folder / SETTINGS, settings)


def check_casing(asked: Mapping[str, bool | None], stored: Mapping[str, bool], folder: Folder) -> None:
    for name, value in asked.items():
        if value is not None and value != stored[name]:
            raise UserError(
                f"{name}={value} was asked for, but the tokenizer in {folder.name} was made with {name}={not value}. "
                "Leave the setting out, or use another vocabulary."
            )


def check_ids_follow_on(tokens: Sequence[AddedToken], count: int, folder: Folder) -> None:
    """The tokens that come after a vocabulary of `count` pieces must leave no gap."""
    ids = [token.id for token in tokens if token.id >= count]
    if ids != list(range(count, count + len(ids))):
        raise UserError(f"The added tokens in {folder.name} do not follow on from its {count:,} pieces.")


@contextlib.contextmanager
def reading(file: files.Path) -> Iterator[None]:
    """Names the vocabulary file in refusals, and reports JSON whose fields are missing or of the wrong type."""
    try:
        yield
    except Unusable as error:
        raise UserError(f"{shown(file)} comes with {error}, which bertjax cannot follow. {_WAY_OUT}") from error
    except UserError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise UserError(
            f"{shown(file)}, or a settings file beside it, is not laid out as transformers writes it "
            f"({type(error).__name__}: {error}). Copy the tokenizer's files again."
        ) from error


def shown(path: files.Path) -> str:
    """A path for a message. Hugging Face's cache goes by the name of the model."""
    return _HUB_CACHE.sub(lambda match: match.group(1).replace("--", "/"), str(path))


def _content(token: Any) -> str | None:
    """A token is stored as a string, or as an object with its options."""
    if isinstance(token, dict):
        token = token.get("content")
    return token if isinstance(token, str) else None


def _read_object(file: files.Path) -> Json:
    content = files.read_json(file) if file.exists() else {}
    if not isinstance(content, dict):
        raise UserError(f"{shown(file)} is not a JSON object.")
    return content
