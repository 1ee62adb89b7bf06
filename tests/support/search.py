"""Made-up files and tiny models for embedders and rerankers."""

import json
import random

import support
from bertjax import finetune
from bertjax.interop import huggingface
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.model.config import ModelConfig
from bertjax.system import cli

CONFIG = ModelConfig(len(support.PIECES), 16, 1, 2, 32, max_position_embeddings=32, initializer_range=0.2)
CUES, ANSWERS, FILLER = support.WORDS[:12], support.WORDS[12:24], support.WORDS[24:]


def save_start(folder, config=CONFIG):
    params = parameters.initialize(parameters.pretraining_shapes(config), config, 0)
    huggingface.save(Bundle(config, support.TOKENIZER, parameters.resize_vocabulary(params, config.vocab_size)), folder)
    return folder


def pairs(count, seed):
    """Twelve documents. A query shares no word with its own, so only training can match them."""
    rng = random.Random(seed)
    rows = []
    for index in range(count):
        topic = index % len(CUES)
        query = " ".join([CUES[topic], *rng.sample(FILLER, rng.randint(2, 3))])
        rows.append(
            {"query": query, "positive": " ".join([ANSWERS[topic]] * 3 + FILLER[topic : topic + 1 + topic % 4])}
        )
    return rows


def documents(count, seed=0):
    """Each has two sentences of its own few words."""
    rng = random.Random(seed)
    vocabularies = [rng.sample(support.WORDS, 4) for _ in range(count)]
    return [{"text": "\n".join(" ".join(rng.choices(words, k=6)) + " ." for _ in range(2))} for words in vocabularies]


def write(folder, **splits):
    folder.mkdir(exist_ok=True)
    for split, rows in splits.items():
        (folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder


def flags(config, init, data, **keys):
    usual = {"init": init, "data.path": data, "max_length": 16, "batch_size": 16, "learning_rate": 0.01, "epochs": 8}
    keys = usual | {key.replace("__", "."): value for key, value in keys.items()}
    return [f"--config=configs/finetune/{config}.py", *(f"--config.{key}={value}" for key, value in keys.items())]


def train(workdir, *arguments, **keys):
    """The exit code of `finetune`."""
    return cli.run(finetune.main, [*flags(*arguments, **keys), f"--workdir={workdir}"])


def dev_scores(workdir):
    return json.loads((workdir / "results.json").read_text())["dev"]
