"""`micro.py` with one program to compile, no evaluation and no tf.data, for tests that start many runs."""

from support.micro import get_config as micro


def get_config():
    config = micro()
    config.phases[1].length = config.phases[0].length
    config.data.update(held_out=0, parallel=False)
    return config
