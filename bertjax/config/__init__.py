"""Config files and their keys, which docs/config.md explains.

A ConfigDict goes no further than this folder: `pretraining.py` and `finetuning.py` check it once, and turn it into
frozen dataclasses.
"""

from bertjax.config.defaults import common_defaults, phase, pretraining_defaults
from bertjax.config.keys import as_dict
from bertjax.config.loading import load, stock

__all__ = ["as_dict", "common_defaults", "load", "phase", "pretraining_defaults", "stock"]
