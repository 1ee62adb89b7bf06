"""The real client against a stand-in for Hugging Face on loopback."""

import contextlib
import functools
import http.server
import shutil
import socket
import threading

import huggingface_hub.constants
import pytest
import support

from bertjax import finetune, load
from bertjax.errors import EXIT_RETRY, UserError
from bertjax.interop import hub
from bertjax.system import cli, files
from bertjax.training import workdir


@pytest.fixture
def failure(monkeypatch, tmp_path):
    """The class of error that fetching from a local port ends in."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client may wait and try again.
    downloads = {name: getattr(huggingface_hub, name) for name in ("snapshot_download", "hf_hub_download")}

    def failure(port, names_the_token=False):
        for name, download in downloads.items():
            local = functools.partial(download, cache_dir=tmp_path, token=False, endpoint=f"http://127.0.0.1:{port}")
            monkeypatch.setattr(huggingface_hub, name, local)
        with pytest.raises(hub.NotFetched, match="owner/name is no file or folder here") as caught:
            hub.fetch("owner/name", ["config.json"])
        assert ("HF_TOKEN" in str(caught.value)) == names_the_token
        return caught.type

    return failure


@contextlib.contextmanager
def answering(status):
    """The port of a server that has no other answer."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

        do_HEAD = do_GET

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port
        finally:
            server.shutdown()


@pytest.fixture
def closed_port():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        yield reserved.getsockname()[1]


@pytest.mark.parametrize(
    ("status", "expected"),
    [
        (401, hub.NotFetched),
        (403, hub.NotFetched),
        (404, hub.NotFetched),
        (429, hub.Unreachable),
        (500, hub.Unreachable),
        (503, hub.Unreachable),
    ],
)
def test_a_failing_server_is_told_from_a_missing_or_forbidden_model(failure, status, expected):
    with answering(status) as port:
        assert failure(port, names_the_token=status in (401, 403)) is expected


def test_a_refused_connection_may_pass_but_offline_mode_will_not(failure, closed_port, monkeypatch):
    assert failure(closed_port) is hub.Unreachable
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert failure(closed_port) is hub.NotFetched


@pytest.fixture
def finetuning(tmp_path):
    """Fine-tunes a model, and returns the exit code."""
    rows = [f"{word} {other},{number % 2}" for number, word in enumerate(support.WORDS) for other in ("ban", "del")]
    (tmp_path / "rows.csv").write_text("\n".join(["text,label", *rows]))
    flags = ["--config=configs/finetune/classify.py", f"--config.data.path={tmp_path}/rows.csv"]
    return lambda model: cli.run(finetune.main, [*flags, f"--workdir={tmp_path}/run", f"--config.init={model}"])


def test_a_rate_limit_ends_fine_tuning_with_the_code_for_a_retry(failure, finetuning):
    with answering(429) as port:
        failure(port)
        assert finetuning("owner/name") == EXIT_RETRY


FIRST, SECOND = "a" * 40, "b" * 40


@pytest.fixture
def repository(monkeypatch, tmp_path, nano_finished):
    """A model with two commits, in place of the client. `branches` says where main is."""

    def download(name, revision=None, **_):
        assert name == "owner/name"
        download.commits.append(download.branches.get(revision or "main", revision))
        return str(tmp_path / download.commits[-1])

    for commit in (FIRST, SECOND):
        shutil.copytree(nano_finished / "model", tmp_path / commit)
    download.branches, download.commits = {"main": FIRST, "v2": SECOND}, []
    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda name, file, **at: f"{download(name, **at)}/{file}")
    return download


def test_a_mirror_whose_description_names_a_commit_that_it_lacks_still_serves_the_model(repository, monkeypatch):
    def by_commit_only(name, revision, **_):
        if revision != FIRST:
            raise FileNotFoundError("no such tree")
        return repository(name, revision)

    monkeypatch.setattr(huggingface_hub, "snapshot_download", by_commit_only)
    assert hub.fetch("owner/name", ["config.json"]).name == FIRST


def test_a_name_may_have_a_revision(repository):
    assert load("owner/name@v2").bundle.history.base_model == "owner/name"
    assert set(repository.commits) == {SECOND}


def test_a_workdir_keeps_to_its_commits_once_it_has_made_progress(repository, tmp_path):
    def start():
        with workdir.keeping_to_its_commits(tmp_path / "run"):
            folder = hub.fetch("owner/name", ["config.json"])
            workdir.Workdir(files.path(tmp_path / "run")).record({}, {})
        return folder.name

    assert start() == FIRST
    repository.branches["main"] = SECOND
    assert start() == SECOND
    (tmp_path / "run/checkpoints/1").mkdir(parents=True)
    repository.branches["main"] = FIRST
    assert [start(), start(), hub.fetch("owner/name", ["config.json"]).name] == [SECOND, SECOND, FIRST]


@pytest.mark.slow
def test_a_run_keeps_to_the_commit_that_it_began_with(repository, nano, tmp_path):
    flags = [*nano, "--config.objective=distill", "--config.teacher=owner/name", "--config.steps=2"]
    flags += ["--workdir", tmp_path / "run"]
    assert support.run_train(*flags) == 0
    assert files.read_json(tmp_path / "run/config.json")["commits"] == [["owner/name", FIRST]]
    repository.branches["main"] = SECOND
    shutil.rmtree(tmp_path / "run/model")
    repository.commits.clear()
    assert support.run_train(*flags) == 0
    assert set(repository.commits) == {FIRST}


@pytest.mark.parametrize("name", ["runs/typo", "models/typo"])
def test_a_missing_local_path_is_not_sought_on_hugging_face(monkeypatch, tmp_path, name):
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "models").mkdir()
    with pytest.raises(UserError, match=f"{name} does not exist.*{name}@main"):
        load(name)


def test_a_cache_with_the_weights_alone_counts_as_not_fetched(repository, tmp_path):
    """`plan` then goes on without the model."""
    for name in ("vocab.txt", "tokenizer.json"):
        (tmp_path / FIRST / name).unlink()
    with pytest.raises(hub.NotFetched, match="has no vocabulary"):
        load("owner/name")
