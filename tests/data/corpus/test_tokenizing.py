import pytest
import support

from bertjax.data.corpus import layouts, tokenizing
from bertjax.errors import Retry


@pytest.mark.parametrize("error", [OSError("Failure of the bucket."), Retry("Failure of a host.")], ids=repr)
def test_a_failure_to_read_comes_out_as_itself_and_leaves_no_short_shard(tmp_path, monkeypatch, capfd, error):
    def read(*_):
        yield from support.documents(1)[0]
        raise error

    monkeypatch.setattr(layouts, "read", read)
    monkeypatch.setattr(tokenizing, "BLOCK_CHARACTERS", 50)
    with pytest.raises(type(error)) as caught:
        support.open_parts(tmp_path, "Ban bel.\n")
    assert caught.value is error
    assert "Failure" not in capfd.readouterr().err
    assert not list(tmp_path.glob("store/tokens-*/*"))
