import pytest

from bertjax.interop import names
from bertjax.model import parameters


@pytest.mark.parametrize("modern", [False, True])
def test_the_table_of_shapes_agrees_with_the_model(make, modern):
    config = make(modern=modern, vocab_size=128).config
    traced = {name: leaf.shape for name, leaf in parameters.flatten(parameters.pretraining_shapes(config)).items()}
    assert traced == names.encoder_shapes(config) | names.pretraining_head_shapes(config)
