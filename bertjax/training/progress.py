"""Turns each step's metrics into logged lines: speed, MFU and time left."""

import datetime
import logging
import time
from collections.abc import Mapping

from bertjax.model.config import ModelConfig

_WORK = ("tokens", "token_pairs", "predictions")

log = logging.getLogger(__name__)


class Progress:
    """Rates cover the training steps since the last line. Evaluation and the start of a save are left out."""

    def __init__(self, model: ModelConfig, peak_flops: float, steps: int):
        self._model, self._peak_flops, self._steps = model, peak_flops, steps
        self._reset(time.monotonic())

    def add(self, metrics: Mapping[str, float], input_wait: float) -> None:
        self._count += 1
        self._waited += input_wait
        self._tokens += metrics["tokens"]
        self._flops += self._model.training_flops(*(metrics[name] for name in _WORK))

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def line(self, step: int, metrics: Mapping[str, float], ended: float, steps_left: float | None) -> dict[str, float]:
        """Logs a progress line and returns its values. `steps_left` is in steps that cost as much as the last one."""
        seconds = max(ended - self._since, 1e-6)
        values = {name: value for name, value in metrics.items() if name not in (*_WORK, "request")} | {
            "tokens_per_second": self._tokens / seconds,
            "mfu": self._flops / seconds / self._peak_flops,
            "input_wait": min(self._waited / seconds, 1.0),
        }
        if steps_left is None:
            ending = "includes start-up"
        else:
            ending = f"{datetime.timedelta(seconds=round(steps_left * seconds / self._count))} left"
        log.info(
            f"step {step:,}/{self._steps:,}  loss {values['loss']:.4f}  rate {values['learning_rate']:.2e}  "
            f"{values['tokens_per_second']:,.0f} tokens/s  MFU {values['mfu']:.1%}  "
            f"input wait {values['input_wait']:.1%}  {ending}"
        )
        self._reset(ended)
        return values

    def _reset(self, since: float) -> None:
        self._since = since
        self._count, self._waited, self._tokens, self._flops = 0, 0.0, 0.0, 0.0
