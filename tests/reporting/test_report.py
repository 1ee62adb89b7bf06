import html.parser
import json
import shutil

from bertjax import report
from bertjax.system import cli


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
        "Layer 1, head 2",
    ):
        assert text in page.text
    assert not {"script", "img", "link"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.tags.count("mark") >= 4 and page.tags.count("polyline") >= 16


def test_a_folder_that_is_no_workdir_is_refused(tmp_path, capsys):
    assert cli.run(report.main, [str(tmp_path)]) == 1
    assert "is not the workdir of a run" in capsys.readouterr().err
