"""The real client against a stand-in for Hugging Face on loopback."""

import functools
import http.server
import socket
import threading

import huggingface_hub
import pytest

from bertjax.interop import hub


@pytest.fixture
def failure(monkeypatch, tmp_path):
    """The class of error that fetching from a local port ends in."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr("time.sleep", lambda seconds: None)  # The client may wait and try again.
    download = functools.partial(huggingface_hub.snapshot_download, cache_dir=tmp_path, token=False)

    def failure(port):
        local = functools.partial(download, endpoint=f"http://127.0.0.1:{port}")
        monkeypatch.setattr(huggingface_hub, "snapshot_download", local)
        with pytest.raises(hub.NotFetched, match="owner/name is no file or folder here") as caught:
            hub.fetch("owner/name", ["config.json"])
        return caught.type

    return failure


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
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_error(status)

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            assert failure(server.server_port) is expected
        finally:
            server.shutdown()


def test_a_refused_connection_may_pass_but_offline_mode_will_not(failure, closed_port, monkeypatch):
    assert failure(closed_port) is hub.Unreachable
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert failure(closed_port) is hub.NotFetched
