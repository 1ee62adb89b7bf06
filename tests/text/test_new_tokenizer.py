"""A tokenizer that the package has never heard of needs only its line in the table, from raw text to predictions."""

import json
import random

import pytest
import support
from support import toy_tokenizer
from support.toy_tokenizer import END, MASK, START, TOY, ToyTokenizer

import bertjax
from bertjax import finetune
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.system import cli, files
from bertjax.text import kinds
from bertjax.text.tokenizer_kind import TokenizerKind

NAMES = support.WORDS[:8]


class ToyKind(TokenizerKind):
    tokenizer_class = ToyTokenizer
    vocabulary_files = ("toy.json",)

    def read(self, file, casing):
        return ToyTokenizer()

    def write(self, tokenizer, folder, max_length, token_types):
        files.write_json(folder / "toy.json", tokenizer.pieces)

    def learn(self, texts, size, casing):
        return ToyTokenizer()


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    """The workdir of a run with whole-word masking, and the batches that it was given."""
    folder = tmp_path_factory.mktemp("toy")
    config, corpus, *_ = support.write_inputs(folder)
    keys = {"tokenizer": "toy", "vocab_size": len(TOY)}
    flags = [f"--config={support.NANO}", corpus, *(f"--config.data.{key}={value}" for key, value in keys.items())]
    seen, batches = [], Pipeline.batches
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(kinds.KINDS, "toy", ToyKind())
        patch.setattr(Pipeline, "batches", lambda *args: (seen.append(rows) or rows for rows in batches(*args)))
        assert support.run_train(*flags, "--config.masking.whole_word=True", "--workdir", folder / "run") == 0
        yield folder / "run", seen


def fine_tune(config, workdir, init, **keys):
    keys |= {"init": init, "max_length": 32, "learning_rate": 1e-2, "steps": 150, "batch_size": 16, "head.dropout": 0}
    flags = [f"--config.{key}={value}" for key, value in keys.items()]
    assert cli.run(finetune.main, [f"--config=configs/finetune/{config}.py", f"--workdir={workdir}", *flags]) == 0
    return bertjax.load(workdir)


def test_it_pre_trains_on_its_own_template_and_whole_words(pretrained):
    workdir, batches = pretrained
    suffixes_predicted = 0
    for row in ({name: array[index] for name, array in batches[0].items()} for index in range(32)):
        ids, places = row["input_ids"].copy(), row["masked_positions"][row["masked_weights"] > 0]
        ids[places] = row["masked_ids"][: len(places)]
        example = ids[row["example_ids"] == 1].tolist()
        assert example[0] == START and example[-1] == END and example.count(END) == 3
        assert not row["token_type_ids"].any() and not TOY.is_special[ids[places]].any()
        for place in places:
            if TOY.pieces[ids[place]] in ("s", "ing") and not TOY.is_special[ids[place - 1]]:
                suffixes_predicted += 1
                assert place - 1 in places
    assert suffixes_predicted and (batches[0]["input_ids"] == MASK).any()
    (result,) = bertjax.load(workdir).predict("ban <mask> del", top_k=1)
    assert result["masks"][0][0]["token"] in toy_tokenizer.PIECES


def test_it_fine_tunes_on_pairs(pretrained, tmp_path):
    rng = random.Random(0)
    pairs = [(" ".join(rng.sample(support.WORDS[2:], 2)), rng.choice(NAMES[:2])) for _ in range(200)]
    rows = [json.dumps({"text": first, "text_pair": second, "label": second}) for first, second in pairs]
    (tmp_path / "pairs.jsonl").write_text("\n".join(rows))
    keys = {"data.path": tmp_path / "pairs.jsonl", "data.text_pair": "text_pair"}
    model = fine_tune("classify", tmp_path / "run", pretrained[0], **keys)
    assert [result["label"] for result in model.classify(pairs[:20])] == [second for _, second in pairs[:20]]


@pytest.mark.slow
def test_it_fine_tunes_on_tags(pretrained, tmp_path):
    rng = random.Random(0)
    sentences = [rng.sample(support.WORDS[:16], 5) for _ in range(200)]
    lines = ["".join(f"{word}s {'B-NAME' if word in NAMES else 'O'}\n" for word in words) for words in sentences]
    (tmp_path / "tags.conll").write_text("\n".join(lines))
    model = fine_tune("conll", tmp_path / "run", pretrained[0], **{"data.path": tmp_path / "tags.conll"})
    (result,) = model.tag(f"{support.WORDS[9]}s {NAMES[0]}s {support.WORDS[10]}s")
    (entity,) = result["entities"]
    assert entity.pop("probability") > 0.9
    assert entity == {"type": "NAME", "text": f"{NAMES[0]}s", "start": 5, "end": 9}
