import numpy as np
from support.gradients import assert_same, draw

from bertjax.model import heads
from bertjax.model.config import ModelConfig


def test_vocabulary_projection_has_the_derived_gradient():
    projection, params = heads.VocabularyProjection(ModelConfig(vocab_size=128)), {"bias": np.zeros(128, np.float32)}
    inputs = draw((2, 3, 8), (128, 8))
    assert_same(lambda *inputs: projection.apply({"params": params}, *inputs), lambda x, table: x @ table.T, inputs)
