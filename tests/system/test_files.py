import concurrent.futures
import contextlib
import os
import resource
import signal

from bertjax.system import cli, files


@contextlib.contextmanager
def disk_that_fills_at(size):
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_a_full_disk_names_the_file_and_leaves_the_old_one_whole(tmp_path, capsys):
    file = tmp_path / "results.json"
    file.write_text("old")
    with disk_that_fills_at(1 << 26):
        assert cli.run(lambda _: files.write_bytes(file, bytes((1 << 26) + 1))) == 1
    assert f"Could not write {file}" in capsys.readouterr().err
    assert os.listdir(tmp_path) == ["results.json"] and file.read_text() == "old"


def test_several_writers_of_one_file_do_not_collide(tmp_path):
    contents = [bytes([value]) * 100_000 for value in range(4)] * 100
    with concurrent.futures.ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda content: files.write_bytes(tmp_path / "shard", content), contents))
    assert os.listdir(tmp_path) == ["shard"] and (tmp_path / "shard").read_bytes() in contents


def test_a_link_is_written_through(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path / "target")
    files.write_text(tmp_path / "link", "new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "target").read_text() == "new"
