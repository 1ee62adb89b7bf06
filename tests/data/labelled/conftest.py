import logging

import pytest

from bertjax.data.tables.source import TableSource


@pytest.fixture
def write(tmp_path):
    def write(name, content, encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return TableSource(str(tmp_path / name))

    return write


@pytest.fixture
def warnings(caplog, monkeypatch):
    """The log, from INFO up."""
    monkeypatch.setattr(logging.getLogger("bertjax"), "handlers", [caplog.handler])
    monkeypatch.setattr(logging.getLogger("bertjax"), "propagate", False)
    caplog.set_level(logging.INFO, "bertjax")
    return caplog
