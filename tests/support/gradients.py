"""Compares two functions in their outputs and gradients."""

import jax
import numpy as np


def draw(*shapes):
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape, np.float32) for shape in shapes]


def assert_same(function, reference, inputs, tolerance=1e-5):
    def results(function):
        output, backward = jax.vjp(function, *inputs)
        return jax.tree.leaves((output, backward(draw((2, *output.shape))[0][1].astype(output.dtype))))

    for found, expected in zip(*jax.jit(lambda: (results(function), results(reference)))(), strict=True):
        expected = np.asarray(expected, np.float32)
        np.testing.assert_allclose(np.asarray(found, np.float32), expected, atol=tolerance * np.abs(expected).max())
