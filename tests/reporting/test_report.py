import html.parser
import json
import shutil

import pytest
from finetuning.conftest import arguments, models, toy  # noqa: F401

from bertjax import finetune, report, tasks
from bertjax.data.tables.source import ReadOptions
from bertjax.system import cli
from bertjax.tasks import splits


class Page(html.parser.HTMLParser):
    def __init__(self, file):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(file.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def page_of(output, *words):
    assert cli.run(report.main, [*map(str, words), "--output", str(output)]) == 0
    return Page(output)


def test_runs_appear_side_by_side_and_their_text_stays_text(finished, tmp_path):
    attack = '<script>alert("x")</script>'
    running = shutil.copytree(finished, tmp_path / "<img src=x>", ignore=shutil.ignore_patterns("model"))
    for name in ("vocab.txt", "tokenizer.json"):
        file = running / "blueprint" / name
        file.write_text(file.read_text().replace("##s", "<script>"))
    corpus = json.loads((running / "corpus.json").read_text())
    corpus["sources"][0]["name"], corpus["held_out_samples"] = attack, [[9, 7, 10, 7, 11, 7, 5]]
    (running / "corpus.json").write_text(json.dumps(corpus))
    with (running / "starts.jsonl").open("a") as starts, (running / "metrics.jsonl").open("a") as metrics:
        starts.write('{"step": 9}\n')
        metrics.write('{"split": "eval", "step": 12, "phase": 2, "<i>unheard_of": 1.5}\n')
        metrics.write('{"split": "train", "st')  # The trainer is in the middle of a line.

    assert cli.run(report.main, [str(finished), str(running), "--output", str(tmp_path / "page.html")]) == 0
    page = Page(tmp_path / "page.html")
    for text in (
        attack,
        "<img src=x>",
        "unfinished",
        "phase 1 ends",
        "restarted at 9",
        "Gradient norm",
        "<i>unheard of",
        "Layer 1, head 2",
    ):
        assert text in page.text
    assert not {"script", "img", "link", "i"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("mark") >= 4 and page.tags.count("polyline") >= 16


def test_a_folder_that_is_no_workdir_is_refused(tmp_path, capsys):
    assert cli.run(report.main, [str(tmp_path)]) == 1
    assert "is not the workdir of a run" in capsys.readouterr().err


def test_the_first_releases_classifier_has_its_scores_and_mistakes(shared, tmp_path, capsys):
    release = shared / "released/a26db0f"
    page = page_of(tmp_path / "a.html", release / "classifier", "--data", release / "reviews.tsv")
    for text in ("2 x ", "classification, from finished", "0.4231 (", "Confusion matrix", "The worst 15 of 15"):
        assert text in page.text
    assert "None" not in page.text

    (tmp_path / "other.tsv").write_text((release / "reviews.tsv").read_text().replace("wit", "fun"))
    for flags in ([], ["--data", tmp_path / "other.tsv"]):
        page = page_of(tmp_path / "b.html", release / "classifier", *flags)
        assert "0.4231" in page.text and "The worst" not in page.text and "--data" in capsys.readouterr().err


def write_run(folder, data, accuracy, guess):
    """The files of a finished classifier that gives every dev text the class `guess`, more surely the later it is."""
    found = splits.read(tasks.find("classification"), ReadOptions(path=str(data)))
    config = {
        "task": {"kind": "classification"},
        "data": {"path": str(data)},
        "model": {},
        "init": "<b>",
        "max_length": 9,
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config | {"fingerprints": {"": found.fingerprint("train", "dev")}}))
    (folder / "results.json").write_text(json.dumps({"dev": {"accuracy": accuracy}}))
    (folder / "metrics.jsonl").write_text(
        json.dumps({"split": "eval", "step": 7, "phase": 1, "accuracy": accuracy}) + "\n"
    )
    predictions = [{"label": guess, "probabilities": {guess: 0.6 + index / 10}} for index in range(3)]
    (folder / "dev_predictions.jsonl").write_text("".join(json.dumps(each) + "\n" for each in predictions))


def test_a_sweep_in_a_folder_of_runs_shows_its_trials_and_its_text_stays_text(tmp_path):
    rows = [("<script>first</script>", "<img>"), ("second", "fine"), ("third \ud83d", "<img>")]
    (tmp_path / "data").mkdir()
    for split in ("train", "dev"):
        lines = [json.dumps({"text": f"{text} {split}", "label": label}) + "\n" for text, label in rows]
        (tmp_path / f"data/{split}.jsonl").write_text("".join(lines))
    sweep = tmp_path / "glue/cola"
    for name, accuracy in (
        ("", 1 / 3),
        ("trials/rate1-seed0", 1 / 3),
        ("trials/rate1-seed1", 0),
        ("trials/rate9-seed0", 0),
    ):
        write_run(sweep / name, tmp_path / "data", accuracy, guess="fine")
    (sweep / "trials/rate9-seed0/results.json").unlink()
    (sweep / "trials/rate9-seed0/diverged.json").write_text('{"reason": "It blew up"}')
    (sweep / "sweep.json").write_text('{"metric": "accuracy", "best": "rate1-seed0"}')

    page = page_of(tmp_path / "a.html", tmp_path / "glue")
    for text in (
        "sweep of 3 trials",
        "rate1-seed0best0.3333",
        "diverged: It blew up",
        "0.1667 ± 0.2357",
        "The worst 2 of 2",
    ):
        assert text in page.text
    assert page.text.index("third") < page.text.index("<script>first</script> dev") and "second" not in page.text
    assert not {"script", "img"} & set(page.tags)

    (sweep / "dev_predictions.jsonl").write_text("{}\n")
    assert "predictions are damaged" in page_of(tmp_path / "a.html", sweep).text


@pytest.mark.slow
def test_a_real_sweep_is_reported(arguments, tmp_path):  # noqa: F811
    assert cli.run(finetune.main, arguments("classify", tmp_path / "run", epochs=1, **{"sweep.restarts": 2})) == 0
    summary = json.loads((tmp_path / "run/sweep.json").read_text())
    (spread,) = (setting["dev"]["accuracy"] for setting in summary["over_seeds"].values())
    page = page_of(tmp_path / "a.html", tmp_path / "run")
    for text in ("1 x 32", f"{summary['best']}best", f"{spread['mean']:.4f} ± {spread['std']:.4f}", "Confusion matrix"):
        assert text in page.text


def test_a_report_replaces_an_earlier_one_and_no_other_file(nano_finished, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("index.html", "results.json"):
        (tmp_path / name).write_text("Mine.")
        assert cli.run(report.main, [str(nano_finished), "--output", f"~/{name}"]) == 1
        assert "left alone" in capsys.readouterr().err and (tmp_path / name).read_text() == "Mine."
    for _ in range(2):
        page_of(tmp_path / "page.html", nano_finished)
