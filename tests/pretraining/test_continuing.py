import dataclasses
import json
import os
import subprocess
import sys

import numpy as np
import pytest
import support
from support import objectives

from bertjax.config import pretraining
from bertjax.errors import UserError
from bertjax.interop import huggingface, loader, replace_vocab
from bertjax.interop.bundle import Bundle, Change, History
from bertjax.model.config import ModelConfig
from bertjax.pretraining import continuing
from bertjax.pretraining.continuing import with_recipe_of
from bertjax.pretraining.inputs import open_inputs, resolve_model
from bertjax.training.workdir import Workdir


@pytest.mark.parametrize(
    ("family", "flags", "examples", "next_sentence"),
    [
        ("bert", {}, "pairs", True),
        ("modernbert", {}, "documents", False),
        ("roberta", {}, "documents", False),
        ("roberta", {"next_sentence": False}, "documents", False),
        ("bert", {"next_sentence": False}, "segments", False),
        ("albert", {}, "order", True),
        ("albert", {"next_sentence": True}, "pairs", True),
        ("albert", {"data.examples": "pairs"}, "pairs", True),
        ("roberta", {"data.examples": "full_sentences"}, "full_sentences", False),
        ("roberta", {"data.examples": "documents"}, "documents", False),
    ],
    ids=str,
)
def test_shipped_pairs_give_way_to_a_family_that_never_saw_any(family, flags, examples, next_sentence):
    asked = pretraining.check(support.load_config("configs/continue.py", **{"data.corpus": "any"} | flags))
    found = with_recipe_of(asked, Bundle(ModelConfig(), support.TOKENIZER, family=family))
    assert {(phase.rows.examples, phase.rows.next_sentence) for phase in found.phases} == {(examples, next_sentence)}
    assert (found.as_written["data"]["examples"], found.as_written["next_sentence"]) == (examples, next_sentence)


def asked(**keys):
    return pretraining.check(support.load_config("configs/continue.py", **{"data.corpus": "any"} | keys))


def test_the_masks_and_the_optimizer_follow_the_family_unless_the_user_chose_them():
    def found(family, **keys):
        settings = with_recipe_of(asked(**keys), Bundle(ModelConfig(), support.TOKENIZER, family=family))
        masking = settings.phases[0].rows.masking
        assert dataclasses.asdict(masking) == settings.as_written["masking"] | {"fall": 0.0}
        return settings.run.optimizer.name, masking.rate, masking.ngram, masking.mask

    assert found("bert") == ("bert_adam", 0.15, 1, 0.8)
    assert found("modernbert") == ("adamw", 0.3, 1, 0.8)
    assert found("modernbert", masking__rate=0.2, optimizer__name="lamb") == ("lamb", 0.2, 1, 0.8)
    assert found("albert") == ("bert_adam", 0.15, 3, 0.8)
    assert found("electra")[-1] == 0.85 and found("electra", masking__keep=0.1)[-1] == 0.8


def test_a_new_vocabulary_gets_muon_and_a_high_rate_until_it_has_been_trained():
    def found(*changes, width=768, **keys):
        config = ModelConfig(hidden_size=width, num_attention_heads=2)
        start = Bundle(config, support.TOKENIZER, family="roberta", history=History(changes=changes))
        settings = continuing.sized_for(with_recipe_of(asked(batch_size=32, **keys), start), start, tokens=1e7)
        dropout = resolve_model(settings, config, config.vocab_size).hidden_dropout_prob
        assert dropout == (0 if replace_vocab.is_untrained(start) else 0.1)
        return settings.run.optimizer.name, settings.as_written["learning_rate"]

    replaced = Change(replace_vocab.REPLACED)
    assert found(replaced, width=128) == ("muon", 3e-3)
    assert found(replaced) == found(replaced, Change("Trimmed")) == ("muon", 5e-4)
    assert found(replaced, learning_rate=1e-4) == ("muon", 1e-4)
    assert found(replaced, Change("Pre-training", tokens=1000)) == found() == ("adamw", 4e-5)


def test_a_discriminator_goes_on_with_replaced_tokens_and_its_own_generator(tmp_path):
    objective = objectives.resolve(tmp_path, objectives.ELECTRA)
    for name, model in objective.export(objective.initial_params(None, seed=0), support.TOKENIZER).items():
        huggingface.save(model, tmp_path / "electra" / name)

    def opened(init, **keys):
        return open_inputs(asked(init=init, **keys), Workdir(support.path(tmp_path / "run")), weights=False).settings

    for init in ("electra", "electra/model"):
        settings = opened(tmp_path / init)
        assert (settings.as_written["objective"], settings.phases[0].rows.examples) == ("replaced_tokens", "segments")
        assert settings.companions["generator.init"].name == str(tmp_path / "electra/generator")
    assert opened(tmp_path / "electra/generator").as_written["objective"] == "masked_lm"

    alone = (tmp_path / "electra/model").rename(tmp_path / "alone")
    with pytest.raises(UserError, match="no generator was found.*generator.init=MODEL"):
        opened(alone)
    assert not opened(alone, objective="replaced_tokens", generator__init="").companions
    assert opened(alone, objective="masked_lm").as_written["objective"] == "masked_lm"


def test_a_small_corpus_is_read_a_few_times(nano, nano_finished, tmp_path):
    keys = {"init": nano_finished, "phases.0.length": 16, "phases.1.length": 16}
    flags = ["--config=configs/continue.py", nano[1], *objectives.as_flags(keys), "--workdir", tmp_path]
    assert support.run_prepare(*flags) == 0
    assert 1 < json.loads((tmp_path / "corpus.json").read_text())["epochs"] < 4


@pytest.mark.parametrize("tokens, batch_size, epochs", [(1.5e5, 8, 3), (2e6, 32, 3), (1e8, 256, 3), (3e9, 256, 1)])
def test_the_steps_and_the_batch_follow_the_corpus(tokens, batch_size, epochs):
    start = Bundle(ModelConfig(), support.TOKENIZER, family="bert")
    found = continuing.sized_for(asked(), start, tokens)
    stored = found.as_written
    assert (found.batch_size, found.steps) == (batch_size, stored["steps"]) and stored["batch_size"] == batch_size
    assert [phase.batch_size for phase in found.phases] == [batch_size, batch_size // 4]
    assert found.steps * batch_size * 128 / tokens == pytest.approx(epochs, rel=0.01)
    assert stored["learning_rate"] == pytest.approx(2e-5 * (batch_size / 32) ** 0.5, rel=0.02)
    assert all(phase.batch_size % 24 == 0 for phase in continuing.sized_for(asked(), start, tokens, devices=24).phases)
    chosen = continuing.sized_for(asked(steps=7, batch_size=5, learning_rate=0.1), start, tokens)
    assert (chosen.steps, chosen.batch_size, chosen.phases[0].peak_rate) == (7, 5, 0.1)


def test_a_model_that_got_worse_is_not_written(micro, finished, tmp_path, capsys):
    flags = [*micro, f"--config.init={finished}", "--config.learning_rate=0.08", "--workdir", tmp_path]
    for _ in ("the run", "the same command again"):
        assert support.run_train(*flags) == 1
        assert "has got worse" in capsys.readouterr().err and not (tmp_path / "model").exists()


def test_the_best_step_is_the_model_if_the_run_got_worse_after_it(micro, finished, tmp_path):
    keys = {"init": f"{finished}@8", "phases.1.rate_scale": 100, "keep_checkpoints": 1}
    assert support.run_train(*micro, *objectives.as_flags(keys), "--workdir", tmp_path) == 0
    losses = {row["step"]: row["masked_lm_loss"] for row in support.metrics(tmp_path, "eval")}
    best = min(losses, key=losses.get)
    assert losses[best] < losses[0] < losses[12]
    card = (tmp_path / "model/README.md").read_text()
    assert f"the weights of step: {best}" in card and f"{round(losses[best], 4)}" in card
    np.testing.assert_equal(loader.load(str(tmp_path)).params, loader.load(f"{tmp_path}@{best}").params)


@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(
    "init, flags, characters",
    [
        ("google/bert_uncased_L-2_H-128_A-2", [], 500_000),
        ("distilbert/distilroberta-base", ["--config.steps=20"], 60_000),
        ("answerdotai/ModernBERT-base", ["--config.steps=20"], 60_000),
    ],
    ids=["bert", "roberta", "modernbert"],
)
def test_one_book_lowers_the_loss_on_another_with_no_tuning(shared, tmp_path, init, flags, characters):
    def run(*arguments):
        one_device = os.environ | {"XLA_FLAGS": ""}
        done = subprocess.run([sys.executable, "-m", *arguments], capture_output=True, text=True, env=one_device)
        assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
        return done.stdout

    books = shared / "data/books"
    flags = [f"--config.init={init}", f"--config.data.corpus={books}/Austen_Pride.txt", *flags]
    run("bertjax.train", "--config=configs/continue.py", f"--workdir={tmp_path}", *flags)
    unseen = [f"--data={books}/ABronte_Agnes.txt", f"--characters={characters}"]
    scores = json.loads(run("bertjax.evaluate", f"--model={tmp_path}", f"--baseline={init}", *unseen))
    print(scores)
    assert max(scores["intervals"]["masked_lm_loss_change"]) < 0
