"""benchmarks/fetch_data.py, against a server on loopback that makes up each file."""

import bz2
import gzip
import http.server
import io
import json
import threading
import zipfile

import pytest

from benchmarks import fetch_data

MRPC = b"Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t1\t2\ta\tb\n0\t3\t4\tc\td\n"
ARTICLES = {"data": [{"paragraphs": [{"context": f"{number}a"}, {"context": f"{number}b"}]} for number in range(12)]}


def content_of(name):
    if name.endswith(".zip"):
        task, packed = name.removesuffix(".zip").removesuffix("-clean"), io.BytesIO()
        with zipfile.ZipFile(packed, "w") as archive:
            for member in (f"{task}/train.tsv", f"{task}/dev.tsv", "../outside"):
                archive.writestr(member, member)
        return packed.getvalue()
    if name == "master":
        with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
            for member in ("data/b.jsonl", "data/a.jsonl", "raw_results/data/c.jsonl"):
                archive.writestr(f"blimp-master/{member}", "\n".join([member] * 40))
        return packed.getvalue()
    if name.startswith("DEU"):
        chapter = "<div><head>I</head><p>Ein\n  <hi>Haus</hi>.</p><p>Ja.</p></div>"
        return f'<TEI xmlns="tei"><p>About</p><text><body><div>{chapter * 2}</div></body></text></TEI>'.encode()
    if name == "simple_agrmt.txt":
        return b"True\ter lacht\nFalse\ter lachen\n"
    if name.startswith("NCBI"):
        return b"\n7|t|On gout.\n7|a|A | B.\n7\t3\t7\tgout\tModifier\tD1\n\n8|t|None.\n8|a|Here.\n"
    if name.endswith(".json"):
        return json.dumps(ARTICLES).encode()
    return {"msr_paraphrase_train.txt": MRPC, "mrpc_dev_ids.tsv": b"3\t4\r\n"}.get(name, name.encode())


@pytest.fixture
def server():
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            name = self.path.rpartition("/")[2]
            server.asked.append(name)
            content = content_of(name)
            self.send_response(404 if name in server.missing else 200)
            self.send_header("Content-Length", str(len(content) + (name in server.cut_short)))
            self.end_headers()
            self.wfile.write(content)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.missing, server.cut_short = [], (), ()
        server.flag = f"--mirror=http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def files_in(folder):
    return {str(file.relative_to(folder)) for file in folder.rglob("*") if file.is_file()}


def test_each_set_is_laid_out_as_the_benchmarks_read_it(server, tmp_path):
    data = tmp_path / "data"
    assert fetch_data.main([str(data), server.flag]) == 0
    assert bz2.decompress((data / "wikipedia/wiki_49.bz2").read_bytes()) == b"wiki_49"
    assert (data / "glue/QQP/dev.tsv").read_text() == "QQP/dev.tsv"
    header, first, second = MRPC.splitlines(True)
    assert (data / "glue/MRPC/train.tsv").read_bytes() == header + first
    assert (data / "glue/MRPC/dev.tsv").read_bytes() == header + second
    assert json.loads((data / "squad/train-v1.1.head.json").read_text())["data"] == ARTICLES["data"][:11]
    assert (data / "multilingual/hi.txt").read_text().startswith("0a\n0b\n\n1a\n")
    pairs = gzip.decompress((data / "blimp/blimp.jsonl.gz").read_bytes())
    assert pairs == b"data/a.jsonl\n" * 30 + b"data/b.jsonl\n" * 30
    assert bz2.decompress((data / "german/unseen.txt.bz2").read_bytes()) == b"Ein Haus.\nJa.\n\nEin Haus.\nJa."
    assert json.loads(gzip.decompress((data / "german/agreement.jsonl.gz").read_bytes()))["sentence_bad"] == "er lachen"
    abstracts = gzip.decompress((data / "ncbi-disease/dev.jsonl.gz").read_bytes()).splitlines()
    assert json.loads(abstracts[0]) == {"id": "7", "text": "On gout. A | B.", "label": [[3, 7, "Disease"]]}
    assert not list(tmp_path.rglob("outside"))


def test_the_files_have_the_names_that_the_tests_of_the_guides_read(server, shared, tmp_path):
    assert fetch_data.main([str(tmp_path), server.flag]) == 0
    assert files_in(tmp_path) <= files_in(shared / "data")


@pytest.mark.parametrize("fault", ["missing", "cut_short"])
def test_a_set_that_fails_leaves_nothing_and_is_the_only_one_fetched_again(server, tmp_path, capsys, fault):
    command = [str(tmp_path), "codah", "xquad", server.flag]
    setattr(server, fault, ["dev.tsv"])
    assert fetch_data.main(command) == 1
    assert "codah could not be fetched" in capsys.readouterr().err
    assert files_in(tmp_path) == {"xquad/xquad.en.json"}

    setattr(server, fault, [])
    server.asked.clear()
    assert fetch_data.main(command) == 0
    assert server.asked == ["train.tsv", "dev.tsv"]
