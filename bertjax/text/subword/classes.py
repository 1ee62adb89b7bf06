"""What the tokenizer classes of transformers know and their files do not say.

A stage is one of the entries of tokenizer.json that text passes through, such as the normaliser.
"""

import dataclasses
from collections.abc import Callable, Mapping

from bertjax.text.subword.tokenizer import METASPACE
from bertjax.text.tokenizer import BERT_TOKENS, ROBERTA_TOKENS, SpecialTokens
from bertjax.text.tokenizer_file import Json


@dataclasses.dataclass(frozen=True)
class TokenizerClass:
    name: str
    algorithm: str
    special: SpecialTokens  # Unless the settings name others.
    # From the settings, and from the steps that hold a SentencePiece model's own normaliser (one, or none).
    stages: Callable[[Json, list[Json]], Json]
    # The settings that it reads, and the stage of a tokenizer.json that each of them overrules.
    overruled: Mapping[str, str]


def normalizers(*steps: Json) -> Json:
    return {"type": "Sequence", "normalizers": list(steps)}


def pre_tokenizers(*steps: Json) -> Json:
    return {"type": "Sequence", "pretokenizers": list(steps)}


def byte_level(add_prefix_space: bool = False, use_regex: bool = True) -> Json:
    return {"type": "ByteLevel", "add_prefix_space": add_prefix_space, "trim_offsets": True, "use_regex": use_regex}


def metaspace(prepend_scheme: str = "always") -> Json:
    return {"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": prepend_scheme, "split": True}


def sentencepiece_stages(settings: Json, own_steps: list[Json]) -> Json:
    """What SentencePiece itself does."""
    marks = metaspace("always" if settings.get("add_prefix_space", True) else "never")
    return {
        "normalizer": normalizers(*own_steps),
        "pre_tokenizer": pre_tokenizers({"type": "WhitespaceSplit"}, marks),
        "decoder": marks,
    }


def roberta_post_processor(settings: Json, special: SpecialTokens, ids: Mapping[str, int]) -> Json:
    return {
        "type": "RobertaProcessing",
        "sep": [special.sep, ids[special.sep]],
        "cls": [special.cls, ids[special.cls]],
        "trim_offsets": bool(settings.get("trim_offsets", True)),
        "add_prefix_space": bool(settings.get("add_prefix_space", False)),
    }


def _roberta_stages(settings: Json, own_steps: list[Json]) -> Json:
    pre_tokenizer = byte_level(bool(settings.get("add_prefix_space", False)))
    return {"normalizer": None, "pre_tokenizer": pre_tokenizer, "decoder": byte_level()}


def _albert_stages(settings: Json, own_steps: list[Json]) -> Json:
    steps = [_replace("String", "``", '"'), _replace("String", "''", '"')]
    if not settings.get("keep_accents", False):
        steps += [{"type": "NFKD"}, {"type": "StripAccents"}]
    if settings.get("do_lower_case", True):
        steps.append({"type": "Lowercase"})
    return sentencepiece_stages(settings, steps + own_steps)


def _deberta_stages(settings: Json, own_steps: list[Json]) -> Json:
    steps: list[Json] = [{"type": "Lowercase"}] if settings.get("do_lower_case", False) else []
    strip = {"type": "Strip", "strip_left": False, "strip_right": True}
    if own_steps:
        steps += [*own_steps, strip, _replace("Regex", " {2,}", " ")]
    else:
        steps += [_replace("Regex", r"\s{2,}|[\n\r\t]", " "), {"type": "NFC"}, strip]
    splits = [{"type": "Punctuation", "behavior": "Isolated"}] if settings.get("split_by_punct", False) else []
    marks = metaspace("always" if settings.get("add_prefix_space", True) else "first")
    return {"normalizer": normalizers(*steps), "pre_tokenizer": pre_tokenizers(*splits, marks), "decoder": marks}


def _replace(pattern_type: str, pattern: str, content: str) -> Json:
    return {"type": "Replace", "pattern": {pattern_type: pattern}, "content": content}


ROBERTA = TokenizerClass(
    "RobertaTokenizer", "BPE", ROBERTA_TOKENS, _roberta_stages, {"add_prefix_space": "pre_tokenizer"}
)
XLM_ROBERTA = TokenizerClass(
    "XLMRobertaTokenizer", "Unigram", ROBERTA_TOKENS, sentencepiece_stages, {"add_prefix_space": "pre_tokenizer"}
)
ALBERT = TokenizerClass(
    "AlbertTokenizer",
    "Unigram",
    BERT_TOKENS._replace(pad="<pad>", unk="<unk>"),
    _albert_stages,
    {"do_lower_case": "normalizer", "keep_accents": "normalizer", "add_prefix_space": "pre_tokenizer"},
)
DEBERTA = TokenizerClass(
    "DebertaV2Tokenizer",
    "Unigram",
    BERT_TOKENS,
    _deberta_stages,
    {"do_lower_case": "normalizer", "split_by_punct": "pre_tokenizer", "add_prefix_space": "pre_tokenizer"},
)
BY_NAME = {known.name: known for known in (ROBERTA, XLM_ROBERTA, ALBERT, DEBERTA)}
BY_NAME |= {"BartTokenizer": ROBERTA, "LongformerTokenizer": ROBERTA}  # RoBERTa's under other names.
BY_NAME["CamembertTokenizer"] = XLM_ROBERTA
