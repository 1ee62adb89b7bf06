"""A bucket inside this process, with the ways of a real one. Nothing here leaves the machine or seeks credentials.

Three clients talk to Cloud Storage. gcsfs is the real one, and its requests go to a server on loopback. Under etils the
fake is TensorFlow's `gfile`: errors are `OpError`s, `isdir` answers False after any error, a read fetches 64 MiB, an
object appears only when its upload is complete, nothing can be appended, and a rename is a copy and a deletion. Under
Orbax it is TensorStore, whose errors are `ValueError`s.

The account has roles/storage.objectAdmin, so it may not ask about the bucket itself.
"""

import functools
import glob
import http.server
import io
import json
import os
import pathlib
import random
import shutil
import threading
import time
import types
import urllib.parse
import uuid

import fsspec
import gcsfs
import tensorstore
from etils.epath import backend, gpath
from orbax.checkpoint._src.path import gcs_utils

from bertjax.system.runtime import tensorflow

NAME = "stand-in"
URL = f"gs://{NAME}"
TENSORFLOW_BLOCK = 64 << 20  # kDefaultBlockSize, in gcs_file_system.h.


class FakeBucket:
    def __init__(self, root):
        self.root = root
        self.read_only = None  # A URL below which writes are forbidden.
        self.unreadable = None  # The same for reads.
        self.fails = lambda verb, url: False  # Whether this request gets a 503.
        self.failures = 0
        self.bytes_read = 0
        self.reads = 0
        self.seconds_per_request = 0  # For benchmarks. Tests never depend on timing.
        self.bytes_per_second = None  # Shared by all downloads, like a host's network link.
        self._link_free_at = 0
        self._errors = tensorflow().errors
        self._lock = threading.Lock()

    def install(self, monkeypatch):
        def backend_of(path):
            return backend.tf_backend if "://" in os.fspath(path) else backend.os_backend

        def open_array(spec, *arguments, **options):
            described = json.dumps(spec.to_json() if hasattr(spec, "to_json") else spec)
            assert "gcs" not in described.replace(str(self.root), ""), described
            if str(self.root) in described and self._is_failing("array", described):
                raise ValueError("UNAVAILABLE: Error opening \"zarr3\" driver: HTTP response code: 503 [source='a:1']")
            return real_open(spec, *arguments, **options)

        async def no_wait(seconds):
            pass

        server = _server()
        monkeypatch.setattr(server, "bucket", self, raising=False)
        monkeypatch.setitem(fsspec.config.conf, "gcs", {"token": "anon", "endpoint_url": server.url})
        monkeypatch.setenv("GCSFS_NO_TELEMETRY", "1")
        monkeypatch.setattr(gcsfs.retry, "asyncio", types.SimpleNamespace(sleep=no_wait))

        real_open = tensorstore.open
        monkeypatch.setattr(backend._TfBackend, "gfile", self)
        monkeypatch.setattr(gpath._GPath, "_backend", property(backend_of))
        monkeypatch.setattr(tensorstore, "open", open_array)
        monkeypatch.setattr(gcs_utils, "_get_bucket_info", lambda name: gcs_utils._BucketInfo())
        monkeypatch.setattr(gcs_utils, "_get_storage_client", None)
        monkeypatch.setattr(gcs_utils, "get_kvstore_for_gcs", lambda url: {"driver": "file", "path": self._local(url)})

    def fail_at_random(self, share, requests, seed=0):
        """That share of the next `requests` requests fail."""
        rng = random.Random(seed)
        draws = iter([rng.random() < share for _ in range(requests)])
        self.fails = lambda verb, url: next(draws, False)

    def _local(self, url):
        url = os.fspath(url)
        assert url.startswith(URL), url
        return str(self.root) + url.removeprefix(URL)

    def _is_failing(self, verb, url):
        with self._lock:
            failing = self.fails(verb, url)
            self.failures += failing
        return failing

    def _transfer(self, size):
        with self._lock:
            self.reads += 1
            self.bytes_read += size
            if not self.bytes_per_second:
                return
            self._link_free_at = max(self._link_free_at, time.monotonic()) + size / self.bytes_per_second
            done_at = self._link_free_at
        time.sleep(max(done_at - time.monotonic(), 0))

    def _request(self, verb, url, must_exist=False):
        time.sleep(self.seconds_per_request)
        local = pathlib.Path(self._local(url))
        if self._is_failing(verb, url):
            raise self._errors.UnavailableError(None, None, "Error executing an HTTP request: HTTP response code 503")
        if verb in ("write", "delete") and self.read_only and url.startswith(self.read_only):
            raise self._errors.PermissionDeniedError(None, None, "HTTP response code 403: no storage.objects.create")
        if verb == "read" and self.unreadable and url.startswith(self.unreadable):
            raise self._errors.PermissionDeniedError(None, None, "HTTP response code 403: no storage.objects.get")
        if verb == "stat" and url.rstrip("/") == URL:
            raise self._errors.PermissionDeniedError(None, None, "HTTP response code 403: no storage.buckets.get")
        if must_exist and not local.exists():
            raise self._errors.NotFoundError(None, None, f"The specified path {url} was not found.")
        return local

    def _read(self, url, start, size):
        local = self._request("read", url, must_exist=True)
        if local.is_dir():
            raise self._errors.NotFoundError(None, None, f"No such object: {url}")
        with local.open("rb") as file:
            file.seek(start)
            content = file.read(min(size, local.stat().st_size))
        self._transfer(len(content))
        return content

    def GFile(self, url, mode):
        if "a" in mode:
            raise self._errors.UnimplementedError(None, None, "An object cannot be appended to.")
        stream = _Download(self, url) if "r" in mode else _Upload(self, url)
        return stream if "b" in mode else io.TextIOWrapper(stream, "utf-8")

    def exists(self, url):
        return self._request("stat", url).exists()

    def stat(self, url):
        local = self._request("stat", url, must_exist=True)
        status = local.stat()
        return types.SimpleNamespace(is_directory=local.is_dir(), length=status.st_size, mtime_nsec=status.st_mtime_ns)

    def isdir(self, url):
        try:
            return self._request("stat", url).is_dir()
        except self._errors.OpError:
            return False

    def listdir(self, url):
        if not self.isdir(url):
            raise self._errors.NotFoundError(None, None, f"Could not find directory {url}")
        return [child.name + ("/" if child.is_dir() else "") for child in self._request("list", url).iterdir()]

    def glob(self, pattern):
        matches = glob.glob(str(self._request("list", pattern)), include_hidden=True)
        return [URL + match.removeprefix(str(self.root)) for match in matches]

    def makedirs(self, url):
        nearest = url
        while not self.exists(nearest):
            nearest = os.path.dirname(nearest)
        self.mkdir(url)

    def mkdir(self, url):
        self._request("write", url).mkdir(parents=True, exist_ok=True)

    def remove(self, url):
        self._request("delete", url, must_exist=True).unlink()

    def rmtree(self, url):
        folder = self._request("delete", url, must_exist=True)
        for file in [file for file in folder.rglob("*") if file.is_file()][:1]:  # It can stop half-way.
            file.unlink()
            self._request("delete", url)
        shutil.rmtree(folder)

    def copy(self, source, url, overwrite=False):
        with self.GFile(url, "wb") as stream:
            stream.write(pathlib.Path(source).read_bytes())

    def rename(self, url, target, overwrite=False):
        shutil.copy(self._request("read", url, must_exist=True), self._request("write", target))
        self.remove(url)


@functools.cache
def _server():
    """One for the process, since gcsfs keeps its client and its connections."""
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), _JsonApi)
    server.socket.listen(128)  # Many threads connect at once.
    server.url = f"http://127.0.0.1:{server.server_port}"
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


class _JsonApi(http.server.BaseHTTPRequestHandler):
    """The requests that gcsfs makes: for a range of an object, and for the names at the top of the bucket."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_GET(self):
        bucket = self.server.bucket
        path = urllib.parse.urlsplit(self.path).path
        try:
            if path == f"/storage/v1/b/{NAME}/o":
                status, content = 200, self._listing(bucket)
            else:
                name = urllib.parse.unquote(path.removeprefix(f"/download/storage/v1/b/{NAME}/o/"))
                status, content = self._download(bucket, f"{URL}/{name}")
        except bucket._errors.OpError as error:
            status = {"UnavailableError": 503, "PermissionDeniedError": 403, "NotFoundError": 404}[type(error).__name__]
            content = error.message.encode()
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    def _listing(self, bucket):
        children = list(bucket._request("list", URL).iterdir())
        items = [{"bucket": NAME, "name": child.name, "size": 1} for child in children if child.is_file()]
        prefixes = [f"{child.name}/" for child in children if child.is_dir()]
        return json.dumps({"kind": "storage#objects", "items": items, "prefixes": prefixes}).encode()

    def _download(self, bucket, url):
        first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
        content = bucket._read(url, first, last + 1 - first)
        return (206, content) if content else (416, b"The requested range cannot be satisfied.")

    def log_message(self, *_):
        pass


class _Download(io.BufferedIOBase):
    """TensorFlow's BufferedGcsRandomAccessFile."""

    def __init__(self, bucket, url):
        self._bucket, self._url, self._position = bucket, url, 0
        self._block, self._block_start = None, 0

    def readable(self):
        return True

    def seek(self, position, whence=0):
        self._position = position

    def read(self, size=-1):
        offset = self._position - self._block_start
        size = TENSORFLOW_BLOCK if size < 0 else size
        if self._block is None or offset < 0 or offset + size > len(self._block) >= TENSORFLOW_BLOCK:
            self._block = self._bucket._read(self._url, self._position, max(size, TENSORFLOW_BLOCK))
            self._block_start, offset = self._position, 0
        content = self._block[offset : offset + size]
        self._position += len(content)
        return content


class _Upload(io.BytesIO):
    def __init__(self, bucket, url):
        self._bucket, self._url = bucket, url

    def close(self):
        if self.closed:
            return
        content = self.getvalue()
        super().close()
        target = self._bucket._request("write", self._url)
        target.parent.mkdir(parents=True, exist_ok=True)
        staged = self._bucket.root.parent / uuid.uuid4().hex
        staged.write_bytes(content)
        staged.replace(target)
