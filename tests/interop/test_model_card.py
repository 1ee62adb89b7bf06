import dataclasses
import shutil

import pytest
import support
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

import bertjax
from bertjax.interop import hub, huggingface, loader, model_card
from bertjax.interop.bundle import Change, Embedding, History, SavedTask
from bertjax.system import files

TRAINED = Change("Fine-tuning", {"learning_rate": 2e-5, "head": {"pooling": "cls"}}, 12345, {"dev accuracy": 0.875})


def metadata(folder):
    _, front, _ = (folder / "README.md").read_text().split("---\n", 2)
    return yaml.safe_load(front)


def test_a_card_tells_the_history_and_an_export_of_an_export_is_the_same(make, tmp_path):
    history = History(base_model="owner/name", base_licence="mit", changes=(TRAINED,))
    huggingface.save(dataclasses.replace(make(), history=history), tmp_path / "first")
    card = (tmp_path / "first/README.md").read_text()
    for fact in ("`owner/name`", "`mit`", "Tokens seen: 12,345", "learning_rate: 2e-05", "dev accuracy: 0.875"):
        assert fact in card
    assert metadata(tmp_path / "first")["base_model"] == "owner/name"
    assert "license" not in metadata(tmp_path / "first") and str(tmp_path) not in card

    bertjax.load(tmp_path / "first").save(tmp_path / "second")
    assert (tmp_path / "second/README.md").read_text() == card


def test_a_sources_own_card_gives_its_licence_and_nothing_else(folder, tmp_path, monkeypatch):
    (folder / "README.md").write_bytes(b"---\r\nlicense: cc-by-nc-4.0\r\n---\r\nThe best model \xff in the world.")
    bertjax.load(folder).save(tmp_path / "out")
    card = (tmp_path / "out/README.md").read_text()
    assert "`cc-by-nc-4.0`" in card and "best model" not in card and folder.name not in card

    monkeypatch.setattr(hub, "fetch", lambda *_, **__: files.path(folder))
    assert loader.load("owner/name").history == History(base_model="owner/name", base_licence="cc-by-nc-4.0")


@pytest.mark.parametrize("line", ["{", "[]", '{"changes": [{"title": 3}]}', '{"changes": [], "new": 1}'])
def test_an_edited_card_does_not_stop_a_model_from_loading(folder, line):
    (folder / "README.md").write_text(f"---\nbertjax: {line}\n---\n")
    assert loader.load(folder).history == History()


def test_a_cache_from_before_cards_were_fetched_still_works_offline(monkeypatch, tmp_path):
    import huggingface_hub

    def offline(name, allow_patterns, **_):
        if "README.md" in allow_patterns:
            raise huggingface_hub.errors.IncompleteSnapshotError("lacks README.md", snapshot_path=str(tmp_path))
        return tmp_path

    monkeypatch.setattr(huggingface_hub, "snapshot_download", offline)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, **_: tmp_path / file)
    assert hub.fetch_with_extras("owner/name", ["config.json"], ["README.md"]) == files.path(tmp_path)
    with pytest.raises(hub.NotFetched):
        hub.fetch("owner/name", ["README.md"])


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.text())
@example("\n```\n<script>alert(1)</script>\x1b[31m\u2028# [a](b)\ud800")
def test_a_label_stays_one_line_of_a_code_block(make, tmp_path_factory, label):
    folder = files.path(tmp_path_factory.mktemp("card"))
    model_card.write(make(("pooler", "classifier"), SavedTask("classification", (label, "other"))), folder)
    lines = (folder / "README.md").read_text().splitlines()
    start = lines.index("```text")
    assert lines[start + 1].startswith('0: "') and lines[start + 1].isprintable()
    assert lines[start + 2 : start + 4] == ['1: "other"', "```"]


def test_a_runs_card_has_its_recipe_and_no_path(nano_finished):
    card = (nano_finished / "model/README.md").read_text()
    assert "random weights" in card and f"Tokens seen: {12 * 32 * 16:,}" in card and "phase 2 steps: 4" in card
    assert nano_finished.name not in card and "corpus" not in card


@pytest.mark.slow
def test_continuing_keeps_the_embedding_settings_and_adds_to_the_card(micro, finished, tmp_path):
    embedding = Embedding("cls", True, 20, truncate_dim=4, prompts={"query": "q: "}, similarity="dot")
    huggingface.save(dataclasses.replace(loader.load(finished), embedding=embedding), tmp_path / "start")
    flags = [*micro, f"--config.init={tmp_path}/start", "--workdir", tmp_path / "run"]
    assert support.run_train(*flags) == 0
    continued = loader.load(tmp_path / "run")
    assert continued.embedding == embedding
    first, second = continued.history.changes
    assert (first.title, second.title) == ("Pre-training", "Continued pre-training")
    *_, last = (line for line in support.metrics(tmp_path / "run") if line["split"] == "eval")
    assert second.scores["eval loss"] == round(last["loss"], 4)

    card = (tmp_path / "run/model/README.md").read_bytes()
    for made_last in ("model", "checkpoints/12"):
        shutil.rmtree(tmp_path / "run" / made_last)
    assert support.run_train(*flags) == 0
    assert (tmp_path / "run/model/README.md").read_bytes() == card and str(tmp_path).encode() not in card


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "task", "to"),
    [
        (("transform", "masked_lm"), None, "huggingface"),
        (("pooler",), None, "tf1"),
        (("span",), SavedTask("span"), "huggingface"),
        (("pooler", "classifier"), SavedTask("choice"), "huggingface"),
        (("classifier",), SavedTask("tagging", ("O", "B-X")), "huggingface"),
    ],
)
def test_the_usage_examples_run(make, tmp_path, capsys, heads, task, to):
    bertjax.Model(make(heads, task)).save(tmp_path / "out", to)
    _, *examples = (tmp_path / "out/README.md").read_text().split("```python")
    for block in examples:
        exec(block.split("```")[0].replace("FOLDER", str(tmp_path / "out")), {})
    assert capsys.readouterr().out.startswith("[")
