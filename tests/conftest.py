import gc
import logging
import os
import signal
import sys
from pathlib import Path

# Before JAX or TensorFlow loads, and inherited by every command that a test starts.
os.environ.update(JAX_PLATFORMS="cpu", TPU_SKIP_MDS_QUERY="1", NO_GCE_CHECK="true", TF_CPP_MIN_LOG_LEVEL="3")
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_force_host_platform_device_count=4"
# Compiling is much of the tests' time. So all workers, commands and later runs share one cache, until `--cache-clear`.
COMPILED = Path(__file__).resolve().parents[1] / ".pytest_cache/d/compiled"
os.environ.update(JAX_COMPILATION_CACHE_DIR=str(COMPILED), JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0")
os.environ.pop("BERTJAX_WORKDIR", None)
# A shell starts a background job with Ctrl-C ignored, which the commands under test would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)
gc.set_threshold(100_000)

import hypothesis  # noqa: E402
import pytest  # noqa: E402

hypothesis.settings.register_profile("quick", derandomize=True, deadline=None, max_examples=50, database=None)
hypothesis.settings.load_profile("quick")


def pytest_sessionstart(session):
    from bertjax.system import cache

    if not hasattr(session.config, "workerinput"):
        cache.drop_damaged_programs(COMPILED)  # Some tests kill a command, perhaps as it writes one.


def pytest_collection_finish():
    """Keeps the garbage collector off the libraries' objects. Tracing makes it run very often."""
    gc.freeze()


@pytest.fixture(autouse=True)
def fresh_log():
    """Undoes a command's set-up of the log, whose handler would write to an earlier test's standard error."""
    log = logging.getLogger("bertjax")
    log.handlers, log.propagate = [], True
    log.setLevel(logging.NOTSET)


@pytest.fixture(autouse=True)
def gradients_in_pytorch():
    """Turns them on again, since the examples on a model's card turn them off for the whole process."""
    if torch := sys.modules.get("torch"):
        torch.set_grad_enabled(True)


@pytest.fixture(scope="session")
def shared():
    """The folder of public data and reference outputs beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not folder.is_dir():
        pytest.skip("needs the public data in ../shared")
    return folder


@pytest.fixture(scope="session")
def micro(tmp_path_factory):
    """The flags of a very small run with two phases, whose token store is ready."""
    import support

    folder = tmp_path_factory.mktemp("micro")
    flags = support.write_inputs(folder)
    assert support.run_prepare(*flags, "--workdir", folder / "prepared") == 0
    return flags


@pytest.fixture(scope="session")
def finished(micro, tmp_path_factory):
    """The workdir of that run on 4 devices. Copy it before changing it."""
    import support

    workdir = tmp_path_factory.mktemp("finished")
    assert support.run_train(*micro, "--workdir", workdir) == 0
    return workdir


@pytest.fixture(scope="session")
def nano(micro):
    """The flags of that run with a single program to compile, and no evaluation."""
    import support

    return [f"--config={support.NANO}", *micro[1:]]


@pytest.fixture(scope="session")
def nano_finished(nano, tmp_path_factory):
    """Its workdir, with the checkpoints of steps 6, 8, 9 and 12. Copy it before changing it."""
    import support

    workdir = tmp_path_factory.mktemp("nano")
    assert support.run_train(*nano, "--config.keep_checkpoints=4", "--workdir", workdir) == 0
    return workdir


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """The fake behind every gs:// path of this test, with no waits between tries."""
    from support.fake_bucket import FakeBucket

    fake = FakeBucket(tmp_path / "bucket")
    fake.root.mkdir()
    fake.install(monkeypatch)
    monkeypatch.setenv("BERTJAX_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr("bertjax.system.bucket.WAITS", (0,) * 7)
    monkeypatch.setattr("bertjax.system.lock.RENEW_SECONDS", 0.05)
    monkeypatch.setattr("bertjax.system.lock.EXPIRE_SECONDS", 2)
    return fake
