import numpy as np
import pytest

from bertjax.data.sampling.pipeline import prefetched
from bertjax.errors import Retry, UserError


@pytest.mark.parametrize("ahead, threads", [(0, 1), (4, 1), (16, 16)])
@pytest.mark.parametrize("kind", [FileNotFoundError, UserError, Retry])
def test_a_failure_reaches_the_reader_as_itself_after_the_results_before_it(kind, ahead, threads, capfd):
    errors = [kind(f"Failure at {index}.") for index in range(30)]

    def build(index):
        if index >= 3:
            raise errors[index]
        return {"ids": np.full((2, 1), index, np.int32)}

    results = prefetched(build, 30, {"ids": (1, np.int32)}, ahead, threads)
    assert [next(results)["ids"].tolist() for _ in range(3)] == [[[index], [index]] for index in range(3)]
    with pytest.raises(kind) as caught:
        next(results)
    assert caught.value is errors[3]
    assert "Failure" not in capfd.readouterr().err
