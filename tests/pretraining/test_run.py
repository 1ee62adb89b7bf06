import json
import random
import shutil

import jax
import numpy as np
import pytest
import support
from support import metrics, run_train

from bertjax import vocab
from bertjax.interop import loader
from bertjax.system import cli
from bertjax.system.runtime import tensorflow
from bertjax.training import step


def test_the_workdir_holds_what_the_manual_says(finished):
    rows = [json.loads(line) for line in (finished / "metrics.jsonl").read_text().splitlines()]
    shared = {"split", "step", "phase", "loss"}
    shared |= {f"{head}_{measure}" for head in ("masked_lm", "next_sentence") for measure in ("loss", "accuracy")}
    train = [row for row in rows if row["split"] == "train"]
    assert [(row["step"], row["phase"]) for row in train] == [(at, 1 + (at > 8)) for at in range(1, 13)]
    of_training = {"learning_rate", "grad_norm", "skipped_steps", "update_ratio", "max_update_ratio"}
    of_training |= {"max_attention_logit", "log_partition"}
    assert all(row.keys() == shared | of_training | {*support.TIMINGS} for row in train)
    assert all(row["tokens_per_second"] > 0 and row["mfu"] is None for row in train)
    assert [(row["step"], row.keys()) for row in rows if row["split"] == "eval"] == [
        (at, shared) for at in (5, 8, 10, 12)
    ]
    assert [row["learning_rate"] / 3e-3 for row in train] == pytest.approx(
        [0, 0.5, *(1 - at / 12 for at in range(2, 12))]
    )
    assert train[-1]["loss"] < train[0]["loss"]
    assert sorted(path.name for path in (finished / "checkpoints").iterdir()) == ["12", "8", "9"]
    assert b"train/masked_lm_loss" in next((finished / "tensorboard").iterdir()).read_bytes()
    config = json.loads((finished / "config.json").read_text())
    assert (config["steps"], config["model"]["vocab_size"]) == (12, len(support.PIECES)) and "jax" in config["versions"]


def test_transformers_loads_the_model_and_agrees(finished):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    from bertjax.model import parameters
    from bertjax.model.heads import PreTraining

    theirs, problems = transformers.AutoModelForPreTraining.from_pretrained(
        finished / "model", output_loading_info=True
    )
    assert not any(problems.values())
    texts = ["Bán dels, kings.", "Pot"], ["Gus ban.", "Mirings, xyz"]
    inputs = transformers.AutoTokenizer.from_pretrained(finished / "model")(*texts, padding=True, return_tensors="np")
    ours = loader.load(str(finished))
    first, second = (ours.tokenizer.encode(side[0]).ids for side in texts)
    assert inputs["input_ids"][0].tolist() == [2, *first, 3, *second, 3]
    places = np.tile(np.arange(inputs["input_ids"].shape[1]), (2, 1))
    batch = {**inputs, "example_ids": inputs["attention_mask"], "position_ids": places, "masked_positions": places}
    params = parameters.resize_vocabulary(ours.params, ours.config.padded_vocab_size)
    found = support.jit_apply(PreTraining(ours.config), params, batch | {"cls_positions": places[:, :1]})
    expected = theirs(**{name: torch.tensor(array) for name, array in inputs.items()})
    np.testing.assert_allclose(found["masked_lm"][..., : len(support.PIECES)], expected[0].detach(), atol=1e-4)
    np.testing.assert_allclose(found["next_sentence"][:, 0], expected[1].detach(), atol=1e-4)


def test_a_finished_run_says_so_and_may_have_moved(finished, tmp_path, capsys):
    shutil.copytree(finished, tmp_path / "run")
    free = ["--config.log_every=7", "--config.mesh.fsdp=2", "--config.accumulation=2", "--config.remat=True"]
    assert run_train(*support.write_inputs(tmp_path), *free, "--workdir", tmp_path / "run") == 0
    assert "already finished" in capsys.readouterr().err
    assert (tmp_path / "run/metrics.jsonl").read_bytes() == (finished / "metrics.jsonl").read_bytes()


def test_another_corpus_or_recipe_is_refused_by_name(micro, finished, tmp_path, capsys):
    shutil.copytree(finished, tmp_path / "run")
    (tmp_path / "other.txt").write_text(support.as_lines(support.documents(seed=1)))
    changes = {
        f"data.corpus={tmp_path}/other.txt": "data.corpus has other contents",
        "learning_rate=0.5": "learning_rate was 0.003 and is now 0.5",
        "phases.1.length=24": "phases.1.length was 32",
        "model.hidden_dropout_prob=0": "model.hidden_dropout_prob was 0.1",
        "data.lowercase=False": "data.lowercase was",
    }
    for change, message in changes.items():
        assert run_train(*micro, f"--config.{change}", "--workdir", tmp_path / "run") == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flag, message",
    [
        ("lerning_rate=1", "Did you mean learning_rate?"),
        ("hidden_size=8", "Did you mean model.hidden_size?"),
        ("steps=many", "is not a whole number"),
        ("steps=1", "fewer than the 2 phases"),
        ("learning_rate=nan", "must be a finite number"),
        ("phases[1].length=33", "phases.1.length=33 is longer than model.max_position_embeddings=32"),
        ("batch_size=6", "batch_size=6 does not split over the mesh's 4"),
        ("accumulation=3", "the next size that does is 36"),
        ("mesh.model=3", "does not fit 4 device(s)"),
        ("mesh.model=4", "num_attention_heads=2 does not split over mesh.model=4"),
        ("model.vocab_size=40", "The vocabulary has 49 entries, but model.vocab_size=40"),
        ("masking.mask=0.9", "must add up to 1"),
        ("attention=quick", "is not one of auto"),
        ("data.weights=1,2", "for each of 1 sources"),
        ("data.corpus=", "No corpus is set"),
        ("data.corpus={tmp}/missing.txt", "missing.txt does not exist"),
        ("data.corpus={tmp}/empty.txt", "is empty"),
        ("data.corpus={tmp}/blank.txt", "is empty"),
    ],
)
def test_a_mistake_gets_one_paragraph_before_anything_compiles(micro, tmp_path, capsys, monkeypatch, flag, message):
    monkeypatch.setattr(step, "make_step", None)
    (tmp_path / "empty.txt").touch()
    (tmp_path / "blank.txt").write_text(" \n\n")
    assert run_train(*micro, f"--config.{flag.format(tmp=tmp_path)}", "--workdir", tmp_path / "run") == 1
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.startswith("error: ") and message in last


def test_the_config_is_checked_before_a_data_set_is_opened(micro, tmp_path, capsys):
    assert (
        run_train(*micro, f"--config.data.corpus=tfds:none@{tmp_path}", "--config.batch_size=6", "--workdir", tmp_path)
        == 1
    )
    assert "batch_size=6" in capsys.readouterr().err


def test_a_non_finite_loss_stops_the_run_and_keeps_the_last_good_checkpoint(nano, tmp_path, capsys):
    flags = ["--config.phases.1.rate_scale=1e38", "--config.checkpoint_every=1", "--config.keep_checkpoints=1"]
    assert run_train(*nano, *flags, "--workdir", tmp_path) == 1
    assert "non-finite" in capsys.readouterr().err
    assert not (tmp_path / "model").exists()
    assert all(np.isfinite(array).all() for array in jax.tree.leaves(loader.load(str(tmp_path)).params))
    assert all(np.isfinite(row["loss"]) for row in metrics(tmp_path) if not row["skipped_steps"])
    assert "NaN" not in (tmp_path / "metrics.jsonl").read_text()


def test_a_run_starts_from_a_models_weights_and_measures_them_first(micro, finished, tmp_path, capsys):
    assert (
        run_train(*micro, f"--config.init={finished}", "--config.model.num_hidden_layers=4", "--workdir", tmp_path) == 1
    )
    assert "contradicts init" in capsys.readouterr().err
    assert run_train(*micro, f"--config.init={finished}", "--config.profile_steps=1", "--workdir", tmp_path) == 0
    first = metrics(tmp_path, "eval")[0]
    assert (first["step"], first["loss"]) == (0, pytest.approx(metrics(finished, "eval")[-1]["loss"], abs=1e-5))
    assert list(tmp_path.glob("profile/**/*.xplane.pb"))


def test_train_reproduces_the_originals_trace_from_its_checkpoint_and_records(shared, tmp_path):
    folder = shared / "reference/original"
    flags = {"init": folder / "initial", "data.corpus": folder / "examples.tfrecord", "data.shuffle": False}
    flags |= {"steps": 20, "batch_size": 8, "learning_rate": 2e-3, "warmup": 0.25, "log_every": 1, "z_loss": 0}
    assert (
        run_train(
            "--config=configs/continue.py", *(f"--config.{k}={v}" for k, v in flags.items()), "--workdir", tmp_path
        )
        == 0
    )
    expected = [json.loads(line) for line in (folder / "losses.jsonl").read_text().splitlines()]
    for name, tolerance in {"masked_lm_loss": 1e-5, "next_sentence_loss": 1e-5, "grad_norm": 3e-5}.items():
        found = [row[name] for row in metrics(tmp_path, "train")]
        np.testing.assert_allclose(found, [row[name] for row in expected], rtol=0, atol=tolerance)
    final = tensorflow().train.load_checkpoint(str(folder / "final/model.ckpt-20"))
    for name, array in support.as_original(loader.load(str(tmp_path))).items():
        np.testing.assert_allclose(array, final.get_tensor(name), rtol=0, atol=2e-5, err_msg=name)


@pytest.mark.slow
def test_a_model_learns_words_that_follow_from_their_neighbours(tmp_path):
    # Each document repeats one word, so any neighbour gives a masked word away, and tells true pairs from random ones.
    rng = random.Random(0)
    documents = [
        [" ".join([word] * rng.randint(3, 4)) for _ in range(24)] for word in rng.choices(support.WORDS, k=1500)
    ]
    flags = {"steps": 900, "model.hidden_size": 48, "model.num_hidden_layers": 2, "model.intermediate_size": 64}
    flags |= {
        "learning_rate": 3e-3,
        "model.initializer_range": 0.1,
        "masking.mask": 1,
        "masking.keep": 0,
        "masking.random": 0,
    }
    flags |= {
        "model.max_position_embeddings": 16,
        "phases.1.length": 16,
        "data.score_repeats": True,  # Every held-out sentence is also trained on.
        "eval_every": 0,
        "checkpoint_every": 0,
    }
    inputs = support.write_inputs(tmp_path, support.as_lines(documents))
    codes, logs = support.finish(
        support.start([*inputs, *(f"--config.{k}={v}" for k, v in flags.items())], tmp_path / "run")
    )
    assert codes == [0], logs
    # In training every chosen position is [MASK], so these are accuracies at [MASK] alone, on batches not yet seen.
    last = metrics(tmp_path / "run", "train")[-50:]
    assert np.mean([row["masked_lm_accuracy"] for row in last]) > 0.9
    assert np.mean([row["next_sentence_accuracy"] for row in last]) > 0.9
    assert metrics(tmp_path / "run", "eval")[-1]["next_sentence_accuracy"] > 0.9


@pytest.mark.slow
def test_a_model_with_a_grown_vocabulary_trains_and_exports(micro, finished, tmp_path):
    (tmp_path / "words.txt").write_text("banings\ndelings\n")
    assert (
        cli.run(vocab.main, [f"--extend={finished}", f"--words={tmp_path}/words.txt", f"--output={tmp_path}/grown"])
        == 0
    )
    flags = [flag for flag in micro if "data.vocab" not in flag] + ["--config.data.held_out=0", "--config.steps=2"]
    assert run_train(*flags, f"--config.init={tmp_path}/grown", "--workdir", tmp_path / "run") == 0
    before, after = loader.load(f"{tmp_path}/grown"), loader.load(f"{tmp_path}/run")
    assert after.tokenizer.encode("banings ban").ids == [len(support.PIECES), support.TOKENIZER.ids["ban"]]
    assert (after.params["masked_lm"]["bias"] != before.params["masked_lm"]["bias"])[-2:].all()


@pytest.mark.slow
@pytest.mark.large
def test_large_takes_real_steps_in_both_phases(shared, tmp_path):
    flags = [f"--config.data.corpus={shared}/data/multilingual/emoji.txt", "--config.steps=3", "--config.batch_size=1"]
    codes, logs = support.finish(support.start(["--config=configs/large.py", *flags], tmp_path))
    assert codes == [0] and "336,226,108 parameters" in logs[0], logs
    assert [row["phase"] for row in metrics(tmp_path, "train")] == [1, 1, 2]
    assert {row["split"] for row in metrics(tmp_path)} == {"train", "eval", "eval_512"}
    shutil.rmtree(tmp_path)  # It is 9 GB.


@pytest.mark.slow
@pytest.mark.large
def test_continuing_bert_tiny_on_books_lowers_their_held_out_loss(shared, tmp_path):
    flags = ["--config.init=google/bert_uncased_L-2_H-128_A-2", f"--config.data.corpus={shared}/data/books"]
    flags += ["--config.steps=60", "--config.batch_size=8", "--config.learning_rate=3e-5"]
    assert run_train("--config=configs/continue.py", *flags, "--workdir", tmp_path) == 0
    losses = [row["masked_lm_loss"] for row in metrics(tmp_path, "eval")]
    print(losses)
    assert losses[-1] < losses[0] - 0.1


@pytest.mark.slow
@pytest.mark.large
def test_the_released_base_scores_well_on_our_held_out_pairs(shared, tmp_path):
    from bertjax.data.sampling import recipe
    from bertjax.data.sampling.masking import Masking
    from bertjax.data.sampling.recipe import RowRecipe
    from bertjax.model import parameters
    from bertjax.model.config import Execution
    from bertjax.objectives import masked_lm
    from bertjax.training import sharding, step

    # All that a run would hold out: on 200 pairs, the accuracy's standard error is as large as its margin.
    base = loader.load("google-bert/bert-base-uncased")
    streams = support.open_streams(shared / "data/wikipedia", tmp_path, base.tokenizer)
    rows = recipe.evaluation_rows(
        support.Parts(streams, 0.01).held_out_text, base.tokenizer, RowRecipe(128, Masking()), 128, 10**4
    )
    mesh = sharding.make_mesh({"data": 4, "fsdp": 1, "model": 1})
    params = parameters.resize_vocabulary(base.params, base.config.padded_vocab_size)
    scores = step.evaluate(masked_lm.make_loss(base.config, Execution(scan=True)), params, rows, mesh, 32)
    print(scores, rows["next_sentence_weights"].sum())
    assert scores["masked_lm_loss"] < 2.4 and scores["next_sentence_accuracy"] > 0.96
