"""Every shipped config, for a few steps of BERT-Tiny on the public data."""

import json
import shutil

import pytest

from bertjax import finetune
from bertjax.system import cli, files

pytestmark = pytest.mark.slow

GLUE = {"cola": "CoLA", "sst2": "SST-2", "mrpc": "MRPC", "stsb": "STS-B", "qqp": "QQP", "mnli": "MNLI"}
GLUE |= {"qnli": "QNLI", "rte": "RTE", "wnli": "WNLI"}


def run(name, data, workdir, *flags):
    keys = ["--config.init=google/bert_uncased_L-2_H-128_A-2", "--config.steps=2", f"--config.data.path={data}"]
    command = ["--config", f"configs/finetune/{name}.py", "--workdir", str(workdir), *keys, *flags]
    assert cli.run(finetune.main, command) == 0
    assert (workdir / "model/model.safetensors").exists()
    return json.loads((workdir / "results.json").read_text())


@pytest.mark.parametrize("name", GLUE)
def test_glue(shared, tmp_path, name):
    folder = shared / "data/glue" / GLUE[name]
    results = run(name, folder, tmp_path)
    assert json.loads((tmp_path / "config.json").read_text())["task"]["metric"] in results["dev"]
    assert ("dev_mismatched" in results) == (name == "mnli")
    if (folder / "test.tsv").exists():
        submitted = (tmp_path / "submission" / f"{GLUE[name]}.tsv").read_text().splitlines()
        assert len(submitted) == len(list(files.read_lines(folder / "test.tsv")))


@pytest.mark.parametrize(("name", "version"), [("squad1", "v1.1"), ("squad2", "v2.0")])
def test_squad(shared, tmp_path, name, version):
    articles = files.read_json(shared / f"data/squad/dev-{version}.json.gz")["data"]
    for split, article in zip(("train", "dev"), articles, strict=False):
        files.write_json(tmp_path / f"{split}-{version}.json", {"data": [{"paragraphs": article["paragraphs"][:10]}]})
    assert {"exact_match", "f1"} <= run(name, tmp_path, tmp_path / "run")["dev"].keys()
    assert (tmp_path / "run/null_odds.json").exists() == (name == "squad2")


def test_swag(shared, tmp_path):
    for name, source in (("train", "val_full.head20"), ("val", "val.head"), ("test", "test.head40")):
        shutil.copy(shared / f"data/swag/{source}.csv", tmp_path / f"{name}.csv")
    overlap = "--config.task.score_overlap=True"  # Both excerpts are of the same questions.
    assert list(run("swag", tmp_path, tmp_path / "run", overlap)) == ["dev"]
    assert len((tmp_path / "run/test_predictions.jsonl").read_text().splitlines()) == 40


@pytest.mark.parametrize(("name", "flags"), [("conll", []), ("conll_features", ["--config.head.bilstm_size=64"])])
def test_tagging(shared, tmp_path, name, flags):
    assert list(run(name, shared / "data/wnut17", tmp_path, *flags)) == ["dev", "test", "baselines"]


def test_classify(shared, tmp_path):
    results = run("classify", shared / "data/glue/SST-2/dev.tsv", tmp_path, "--config.data.text=sentence")
    assert 0 < results["dev"]["accuracy"] < 1
