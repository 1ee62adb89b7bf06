"""The example on a fine-tuned model's card, run as written in transformers, gives bertjax's predictions."""

import dataclasses
import functools

import numpy as np
import pytest

import bertjax
from bertjax import tasks
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.model import parameters
from bertjax.model.config import HeadOptions, ModelConfig
from bertjax.model.task_heads import POSITIONS, TaskNetwork
from bertjax.text import kinds
from bertjax.text.subword import classes
from bertjax.text.tokenizer import ROBERTA_TOKENS
from bertjax.text.tokenizer_kind import Casing

transformers = pytest.importorskip("transformers")
slow = pytest.mark.slow

WORDS = "The quick brown fox jumps over Ada's lazy dog , while 12 naïve zebras (from Zürich) watch quietly .".split()
GENERATOR = np.random.default_rng(0)
TEXTS = [" ".join(GENERATOR.choice(WORDS, count)) for count in (1, 3, 6, 9, 14, 25, 40, 41, 70, 90)]
PAIRS = [*zip(TEXTS, TEXTS[::-1], strict=True), *zip(TEXTS[4:], TEXTS[5:], strict=False)]
TOKENIZERS = ["wordpiece", "bpe", "roberta", "unigram"]
WINDOWS = {"long_text": "windows", "doc_stride": 17, "max_windows": 5}
CLASSES, SCORE = ("a", "b", "c", "d"), ("score",)


@functools.cache
def learned(name):
    if name != "roberta":
        return kinds.named(name).learn(TEXTS * 3, 290 if name == "bpe" else 70, Casing(False, False))
    # RoBERTa's stages and special tokens, which transformers runs with a class of its own.
    own = learned("bpe")
    spelled = dict(zip(own.special, ROBERTA_TOKENS, strict=True))
    vocab = {spelled.get(piece, piece): number for piece, number in own.content["model"]["vocab"].items()}
    content = own.content | classes.ROBERTA.stages({}, [])
    content["model"] = content["model"] | {"vocab": vocab, "unk_token": None}
    content["added_tokens"] = [token | {"content": spelled[token["content"]]} for token in content["added_tokens"]]
    content["post_processor"] = classes.roberta_post_processor({}, ROBERTA_TOKENS, vocab)
    return type(own)(content, ROBERTA_TOKENS)


def exported(folder, tokenizer, kind, labels=(), **settings):
    """A random model as it loads again, and the `predict` of its card."""
    modern = {"pre_norm": True, "rotary": True, "gated": True, "use_bias": False, "type_vocab_size": 0}
    is_modern = tokenizer is learned("bpe")
    fields = {"max_position_embeddings": 64, "initializer_range": 0.4, **(modern if is_modern else {})}
    config, head = ModelConfig(len(tokenizer), 16, 1, 2, 16, **fields), HeadOptions("mean" if is_modern else "cls")
    shapes = parameters.shapes(TaskNetwork(config, tasks.find(kind).head(labels), head), *POSITIONS)
    params = parameters.resize_vocabulary(parameters.initialize(shapes, config, 0), len(tokenizer))
    saved = dataclasses.asdict(tasks.find(kind).settings_class(max_length=32)) | dataclasses.asdict(head) | settings
    bertjax.Model(Bundle(config, tokenizer, params, SavedTask(kind, labels, saved))).save(folder / "model")

    *_, example = (folder / "model/README.md").read_text().split("```python")
    names = {}
    exec(example.split("```")[0].replace("FOLDER", str(folder / "model")), names)
    return bertjax.load(folder / "model"), names["predict"]


@pytest.mark.parametrize("name", [pytest.param(name, marks=slow) for name in TOKENIZERS])
@pytest.mark.parametrize("long_text", [{}, WINDOWS], ids=["truncate", "windows"])
@pytest.mark.parametrize("takes_pairs", [False, True], ids=["texts", "pairs"])
@pytest.mark.parametrize(
    ("labels", "settings", "key"),
    [(CLASSES, {}, "label"), (SCORE, {}, "score"), (CLASSES, {"multi_label": True, "label_threshold": 0.6}, "labels")],
    ids=["classes", "regression", "multi_label"],
)
def test_a_classifier(tmp_path, name, long_text, takes_pairs, labels, settings, key):
    keys = settings | long_text | {"takes_pairs": takes_pairs}
    model, predict = exported(tmp_path, learned(name), "classification", labels, **keys)
    ours = [result[key] for result in model.classify(PAIRS if takes_pairs else TEXTS)]
    theirs = [predict(*pair) for pair in PAIRS] if takes_pairs else list(map(predict, TEXTS))
    assert theirs == (pytest.approx(ours, abs=1e-4) if key == "score" else ours)


def test_transformers_cuts_a_text_where_the_classifier_does(tmp_path):
    model, _ = exported(tmp_path, learned("wordpiece"), "classification", SCORE)
    pipeline = transformers.pipeline("text-classification", str(tmp_path / "model"), function_to_apply="none")
    ours = [result["score"] for result in model.classify(TEXTS)]
    assert [result["score"] for result in pipeline(TEXTS, truncation=True)] == pytest.approx(ours, abs=1e-4)


@slow
@pytest.mark.parametrize("name", TOKENIZERS)
def test_multiple_choice(tmp_path, name):
    model, predict = exported(tmp_path, learned(name), "choice")
    offers = [{"text": text, "choices": TEXTS[start % 4 :: 2]} for start, text in enumerate(TEXTS)]
    assert [predict(**offer) for offer in offers] == [result["label"] for result in model.choose(offers)]


@slow
@pytest.mark.parametrize("name", TOKENIZERS)
@pytest.mark.parametrize("null", [{}, {"allow_null": True, "null_threshold": -4.0}], ids=["answers", "null"])
def test_spans(tmp_path, name, null):
    keys = {"doc_stride": 7, "max_query_length": 9, "max_answer_length": 6, "n_best": 5}
    model, predict = exported(tmp_path, learned(name), "span", **keys, **null)
    assert [predict(*pair) for pair in PAIRS] == [result["answer"].strip() for result in model.answer(PAIRS)]


@pytest.mark.parametrize(
    ("name", "as_trained_now"),
    [
        ("roberta", True),
        *(pytest.param(name, True, marks=slow) for name in ("wordpiece", "bpe", "unigram")),
        *(pytest.param(name, False, marks=slow) for name in ("bpe", "roberta")),
    ],
)
def test_a_tagger(tmp_path, name, as_trained_now):
    tokenizer = learned(name).with_leading_space() if as_trained_now else learned(name)
    model, predict = exported(tmp_path, tokenizer, "tagging", ("O", "B-X", "I-X", "B-Y", "I-Y"))
    sentences = [text.split() for text in TEXTS] + [["Ada", "北京", "\u200b", "fox"]]
    ours = [result["tags"] for result in model.tag([{"words": words} for words in sentences])]
    assert list(map(predict, sentences)) == ours

    if as_trained_now:  # Then transformers' usual way gives the same pieces too.
        theirs = transformers.AutoTokenizer.from_pretrained(tmp_path / "model")
        ids = theirs(WORDS, is_split_into_words=True, add_special_tokens=False)["input_ids"]
        assert ids == [piece for word in WORDS for piece in learned(name).encode_continuation(word)]
