"""`micro.py` with every kind of phase: left to right, a mix of its own, a falling masking rate, and a mean."""

import pathlib

from bertjax.config import load, phase


def get_config():
    config = load(str(pathlib.Path(__file__).with_name("micro.py")))
    config.phases = (phase(16, share=1, causal=True, weights=(1, 0)), phase(16, share=2, weights=(1, 3)))
    config.masking.update(rate=0.5, final_rate=0.15)
    config.average.update(checkpoints=3, span=0.34)
    config.keep_checkpoints = 1
    return config
