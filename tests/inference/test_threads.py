"""One `Model`, shared by threads."""

import concurrent.futures
import functools
import random
import threading

import numpy as np
import pytest

import bertjax
from bertjax.interop.bundle import SavedTask

WORDS = "the cat sat on mat hello Émile dog , .".split()
THREADS = 8


def texts(seed, count):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=40)) for _ in range(count)]


def jobs(model, count):
    """Eight calls, each on its own texts."""
    calls = [
        model.embed,
        model.classify,
        lambda own: model.predict([f"[MASK] {text}" for text in own], "fill-mask"),
        lambda own: model.rerank("the cat", own),
        lambda own: model.predict(own, "tokens"),
        lambda own: model.embed(iter(own)),
        lambda own: model.classify(zip(own, reversed(own), strict=True)),
        # Its inputs are themselves predicted, while it waits for the device.
        lambda own: model.embed(
            f"{found['score'] > 0} {text}" for found, text in zip(model.stream(own), own, strict=True)
        ),
    ]
    return [functools.partial(call, texts(seed, count)) for seed, call in enumerate(calls)]


@pytest.mark.parametrize("chunk, count", [(256, 12), pytest.param(None, 1000, marks=pytest.mark.slow)])
def test_eight_threads_with_large_inputs_and_mixed_tasks_get_the_results_of_one(make, chunk, count):
    bundle = make(("transform", "masked_lm", "pooler", "classifier"), SavedTask("classification", ("score",)))
    model = bertjax.Model(bundle)
    model.chunk_tokens = chunk or model.chunk_tokens
    tokens = sum(len(found["input_ids"]) for found in model.predict(texts(0, count), "tokens"))
    assert tokens > 1.4 * model.chunk_tokens  # So that each call reads ahead.
    together = threading.Barrier(THREADS)

    def run(job):
        together.wait()
        return job()

    with concurrent.futures.ThreadPoolExecutor(THREADS) as pool:  # The first calls also load and compile.
        shared = list(pool.map(run, jobs(model, count)))
    np.testing.assert_equal(shared, [job() for job in jobs(model, count)])
