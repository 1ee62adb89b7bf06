"""The defaults of fine-tuning, under the name that config files import them by."""

from bertjax.config.finetuning_defaults import defaults

__all__ = ["defaults"]
