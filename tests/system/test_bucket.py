"""The code for gs:// paths, against a stand-in inside this process. Nothing here reaches a network.

The stand-in takes the place of etils' storage backend, and like a bucket it can neither rename nor append. Orbax
writes arrays through TensorStore's own client, which cannot be replaced in this way, so checkpoints stay local.
"""

import io
import os
import time

import numpy as np
import pytest
import support
from etils.epath import backend, gpath

from bertjax.errors import UserError
from bertjax.system import files, lock
from bertjax.training import workdir

BUCKET = "gs://stand-in"


class ObjectStore:
    def __init__(self, root):
        self._root = str(root)

    def _local(self, name):
        assert name.startswith(BUCKET), name
        return self._root + name.removeprefix(BUCKET)

    def open(self, name, mode):
        assert "a" not in mode, "Objects cannot be appended to."
        local = self._local(name)
        if "r" in mode:
            return backend.os_backend.open(local, mode)

        class Upload(io.BytesIO):
            def close(self):
                if not self.closed:
                    files.write_bytes(local, self.getvalue())
                super().close()

        return Upload() if "b" in mode else io.TextIOWrapper(Upload())

    def glob(self, pattern):
        return [BUCKET + found.removeprefix(self._root) for found in backend.os_backend.glob(self._local(pattern))]

    def __getattr__(self, method):
        assert method not in ("rename", "replace"), "Objects cannot be renamed."
        return lambda name, **options: getattr(backend.os_backend, method)(self._local(name), **options)


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    (tmp_path / "bucket").mkdir()
    store = ObjectStore(tmp_path / "bucket")
    monkeypatch.setattr(
        gpath._GPath, "_backend", property(lambda path: store if "://" in os.fspath(path) else backend.os_backend)
    )
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lock, "EXPIRE_SECONDS", 2)
    return tmp_path / "bucket"


def test_a_run_with_its_corpus_store_and_workdir_in_a_bucket_matches_a_local_one(
    bucket, finished, tmp_path, monkeypatch
):
    monkeypatch.setattr(workdir.Workdir, "checkpoints", files.path(tmp_path / "checkpoints"))
    flags = [
        flag.replace(str(bucket), BUCKET).replace("corpus.txt", "corp*.txt") for flag in support.write_inputs(bucket)
    ]
    for _ in range(2):  # The second start resumes at the last checkpoint, and exports again.
        (bucket / "run/model/config.json").unlink(missing_ok=True)
        assert support.run_train(*flags, "--workdir", f"{BUCKET}/run") == 0
        np.testing.assert_equal(support.weights(bucket / "run"), support.weights(finished))
        assert support.metrics(bucket / "run") == support.metrics(finished)
    assert len(list(bucket.glob("run/tensorboard/*"))) == 2 and not (bucket / "run/.lease").exists()


def test_a_live_lease_refuses_and_a_dead_one_expires(bucket):
    folder = files.path(f"{BUCKET}/run")
    with lock.hold(folder), pytest.raises(UserError, match="Another trainer"), lock.hold(folder):
        pass
    (bucket / "run/.lease").write_text(f"dead/1 {time.time() + 10**6}")
    with lock.hold(folder):
        assert "dead" not in (bucket / "run/.lease").read_text()
