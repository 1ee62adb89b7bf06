import dataclasses
import json
import logging
import string

import numpy as np
import pytest

from bertjax.interop import huggingface, names, tensors
from bertjax.interop.bundle import Bundle
from bertjax.model.config import ModelConfig
from bertjax.system import cli
from bertjax.text.wordpiece.tokenizer import Normalizer, WordPiece

PIECES = (
    *("[PAD]", "[unused0]", "[unused1]", "[unused2]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *string.ascii_lowercase,
    *(f"##{letter}" for letter in string.ascii_lowercase),
    *"the cat sat on mat hello Hello Émile emile . , [ ] |".split(),
)
MODERN = {"pre_norm": True, "rotary": True, "gated": True, "use_bias": False, "type_vocab_size": 0}
PRETRAINING_HEADS = ("transform", "masked_lm", "pooler", "next_sentence")


@pytest.fixture(scope="session")
def make():
    """Builds a tiny cased model. Every weight is large and random, so that no mix-up can cancel out."""

    def make(heads=PRETRAINING_HEADS, task=None, modern=False, **fields):
        sizes = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 24}
        config = ModelConfig(vocab_size=len(PIECES), max_position_embeddings=80, **sizes, **(MODERN if modern else {}))
        config = dataclasses.replace(config, **fields)
        generator = np.random.default_rng(0)
        flat = {
            name: generator.normal(name.endswith("scale"), 0.3, shape).astype(np.float32)
            for name, shape in names.standard_shapes(config, len(task.labels) if task and task.labels else 1).items()
            if name.partition("/")[0] in ("encoder", *heads)
        }
        return Bundle(config, WordPiece(PIECES, Normalizer(False, False)), tensors.unflatten(flat), task)

    return make


@pytest.fixture
def folder(make, tmp_path):
    """`make()` as a Hugging Face folder."""
    huggingface.save(make(), tmp_path / "a modèle")
    return tmp_path / "a modèle"


@pytest.fixture(scope="session")
def assert_same():
    def assert_same(first, second):
        assert (first.config, first.task, first.embedding) == (second.config, second.task, second.embedding)
        assert first.tokenizer.fingerprint == second.tokenizer.fingerprint
        np.testing.assert_equal(first.params, second.params)

    return assert_same


@pytest.fixture(scope="session")
def edit_json():
    return lambda file, **fields: file.write_text(json.dumps(json.loads(file.read_text()) | fields))


@pytest.fixture
def command(capfd):
    """Runs a command's module in this process, and returns (exit code, output, log)."""
    return lambda module, *argv: (cli.run(module.main, list(map(str, argv))), *capfd.readouterr())


@pytest.fixture(autouse=True)
def log_to_pytest(monkeypatch, caplog):
    """Undoes what an earlier `cli.run` did to the log."""
    monkeypatch.setattr(logging.getLogger("bertjax"), "handlers", [])
    monkeypatch.setattr(logging.getLogger("bertjax"), "propagate", True)
    caplog.set_level(logging.INFO, "bertjax")
