import json

import numpy as np
import pytest

from bertjax import finetune
from bertjax.interop import huggingface
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.model.config import ModelConfig
from bertjax.system import cli
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece

FILLER = ["the", "cat", "sat", "on", "mats"]
PIECES = [*SPECIAL_TOKENS, "the", "cat", "sat", "on", "mat", "##s", "good", "bad", "ann", "lee", "who", "?"]
VARIANTS = {
    "bert": {},
    "causal": {"causal": True},
    "modern": {"pre_norm": True, "rotary": True, "gated": True, "use_bias": False, "type_vocab_size": 0},
}


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """Folders of tiny untrained models, by variant."""
    folder = tmp_path_factory.mktemp("models")
    for name, fields in VARIANTS.items():
        config = ModelConfig(len(PIECES), 32, 1, 2, 64, max_position_embeddings=64, initializer_range=0.1, **fields)
        params = parameters.initialize(parameters.pretraining_shapes(config, name == "bert"), config, 0)
        bundle = Bundle(config, WordPiece(PIECES, Normalizer()), parameters.resize_vocabulary(params, len(PIECES)))
        huggingface.save(bundle, folder / name)
    return folder


@pytest.fixture(scope="session")
def toy(tmp_path_factory):
    """A folder for each config, with a task that a few dozen steps can learn."""
    generator, root = np.random.default_rng(0), tmp_path_factory.mktemp("toy données")

    def around(word, most=4):
        before, after = (" ".join(generator.choice(FILLER, generator.integers(1, most))) for _ in range(2))
        return f"{before} {word} {after}"

    def example(name, index):
        word = ("good", "bad")[index % 2]
        if name == "classify":
            return {"text": around(word), "label": {"good": "positive", "bad": "négatif"}[word]}
        if name == "stsb":
            return {"sentence1": around("cat"), "sentence2": around(word), "score": 1.5 * (word == "good") - 0.5}
        if name == "swag":
            choices = [around("good" if place == index % 3 else "bad", 2) for place in range(3)]
            return {"text": around("cat", 2), "choices": choices, "label": index % 3}
        if name == "conll":
            words = around("Ann Lee").split()
            return {"words": words, "tags": [{"Ann": "B-PER", "Lee": "I-PER"}.get(word, "O") for word in words]}
        context = around("Ann  Lee" if index % 3 else "cat", 16)
        answers = [{"text": "Ann  Lee", "answer_start": context.find("Ann")}] * bool(index % 3)
        return {"id": f"q{index}", "question": "Who?", "context": context, "answers": answers}

    for name in ("classify", "stsb", "swag", "conll", "squad2"):
        (root / name).mkdir()
        for split, count in (("train", 101), ("dev", 37), ("test", 5)):
            rows = [example(name, index) for index in range(count)]
            if split == "test":
                rows = [
                    {k: v for k, v in row.items() if k not in ("label", "score", "tags", "answers")} for row in rows
                ]
            (root / name / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return root


@pytest.fixture(scope="session")
def arguments(models, toy):
    """The command line that trains a config on its toy task."""

    def arguments(name, workdir, variant="bert", **keys):
        usual = {"init": models / variant, "data.path": toy / name, "max_length": 32, "batch_size": 16}
        keys = usual | {"learning_rate": 0.01, "epochs": 10, "baselines": False} | keys
        flags = [f"--config.{key}={value}" for key, value in keys.items()]
        return ["--config", f"configs/finetune/{name}.py", "--workdir", str(workdir), *flags]

    return arguments


@pytest.fixture(scope="session")
def trained(arguments, tmp_path_factory):
    """The workdir of a finished toy run. Each is made once."""
    workdirs = {}

    def trained(name, variant="bert"):
        if (name, variant) not in workdirs:
            workdir = tmp_path_factory.mktemp(name)
            assert cli.run(finetune.main, arguments(name, workdir, variant)) == 0
            workdirs[name, variant] = workdir
        return workdirs[name, variant]

    return trained
