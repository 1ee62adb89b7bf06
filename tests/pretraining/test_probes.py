"""Probes during a run, and the verdict that `report` draws from them."""

import csv
import json
import shutil

import numpy as np
import pytest
import support
from reporting.test_report import page_of
from support import finish, metrics, start_hosts, weights

from bertjax import evaluate
from bertjax.system import cli

NAMES = ("pairs", "classes", "prose")


@pytest.fixture(scope="module")
def probes(tmp_path_factory):
    """The flag that names one probe of each kind."""
    folder = tmp_path_factory.mktemp("probes")
    texts = [sentence for document in support.documents(6, seed=1) for sentence in document]
    tables = {
        "pairs": [("sentence_good", "sentence_bad"), *((text, f". {text[:-1]}") for text in texts[:9])],
        "classes": [("text", "label"), *((text, "ings" in text) for text in texts)],
    }
    for name, rows in tables.items():
        with (folder / f"{name}.csv").open("w", newline="") as stream:
            csv.writer(stream).writerows(rows)
    (folder / "prose.txt").write_text("\n".join(texts))
    return f"--config.probes={folder}/pairs.csv,{folder}/classes.csv,{folder}/prose.txt"


@pytest.fixture(scope="module")
def probed(micro, probes, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("probed")
    assert support.run_train(*micro, probes, "--workdir", workdir) == 0
    return workdir


def without_probes(workdir):
    return [line for line in metrics(workdir) if not line["split"].startswith("probe/")]


def test_probes_are_scored_at_each_evaluation_and_change_nothing(probed, finished):
    np.testing.assert_equal(weights(probed), weights(finished))
    assert without_probes(probed) == metrics(finished)
    assert (probed / "model/README.md").read_text() == (finished / "model/README.md").read_text()
    for name in NAMES:
        assert [line["step"] for line in metrics(probed, f"probe/{name}")] == [5, 8, 10, 12]


def test_the_last_scores_are_those_that_evaluate_gives_the_model(probed, probes, capsys):
    files = probes.partition("=")[2].split(",")
    for name, file, metric in zip(NAMES, files, ("accuracy", "accuracy", "bits_per_byte"), strict=True):
        flags = ["--probe"] if name == "classes" else []
        assert cli.run(evaluate.main, [f"--model={probed}", f"--data={file}", "--resamples=0", *flags]) == 0
        expected = json.loads(capsys.readouterr().out)[metric]
        assert metrics(probed, f"probe/{name}")[-1][metric] == pytest.approx(expected, abs=1e-5)


def test_the_report_opens_with_a_verdict_beside_the_baseline(probed, tmp_path):
    text = page_of(tmp_path / "a.html", probed, "--baseline", f"{probed}@8").text
    verdict = text[text.index("any good?") : text.index("Latest evaluation")]
    last = metrics(probed, "eval")[-1]["masked_lm_loss"]
    assert f"Its held-out loss is {last:.2f} at step 12" in verdict and "guessing by frequency" in verdict
    assert f"On prose it is ahead of {probed}@8" in verdict and "On held-out text it is" in verdict
    assert "On pairs: Accuracy" in verdict and "Share scored" not in text

    moved = shutil.copytree(probed, tmp_path / "moved")
    config = json.loads((moved / "config.json").read_text())
    (moved / "config.json").write_text(json.dumps(config | {"probes": ["gone/pairs.csv"]}))
    text = page_of(tmp_path / "b.html", moved, "--baseline", probed).text
    assert "On held-out text it is level with" in text and "On pairs: Accuracy" in text


def test_a_probe_that_cannot_be_scored_is_refused_before_the_run_begins(nano, probes, tmp_path, capsys):
    for flags, message in (
        (["--config.probes=typo.csv"], "probes names typo.csv, which does not exist"),
        ([probes, "--config.objective=replaced_tokens", "--config.next_sentence=False"], "needs a masked-LM head"),
    ):
        assert support.run_train(*nano, *flags, "--workdir", tmp_path / "run") == 1
        assert message in capsys.readouterr().err and not (tmp_path / "run").exists()


@pytest.mark.slow
def test_two_hosts_score_the_probes_together_and_train_as_without_them(micro, probes, probed, tmp_path):
    for name, flags in (("with", [probes]), ("without", [])):
        codes, logs = finish(*start_hosts([*micro, *flags], tmp_path / name, 2, {}))
        assert codes == [0, 0], logs
    np.testing.assert_equal(weights(tmp_path / "with"), weights(tmp_path / "without"))
    assert without_probes(tmp_path / "with") == metrics(tmp_path / "without")
    for found, expected in zip(metrics(tmp_path / "with", "probe/prose"), metrics(probed, "probe/prose"), strict=True):
        assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_the_first_score_comes_early_and_a_discriminator_is_probed_too(micro, probes, tmp_path):
    flags = ["--config.steps=120", "--config.eval_every=100", "--config.checkpoint_every=0"]
    flags += ["--config.objective=replaced_tokens", "--config.next_sentence=False", "--config.generator.width=1"]
    flags += ["--config.generator.sharing=disentangled", "--config.probes=" + probes.split(",")[1]]
    assert support.run_train(*micro, *flags, "--workdir", tmp_path) == 0
    for split in ("eval", "probe/classes"):
        assert [line["step"] for line in metrics(tmp_path, split)] == [10, 80, 100, 120]
