"""Turns each step's metrics into logged lines: speed, MFU and time left."""

import datetime
import logging
import time
from collections.abc import Mapping, Sequence

from bertjax.training import passes
from bertjax.training.passes import Pass, Workload

_NOT_LOGGED = (*Workload._fields, "request")

log = logging.getLogger(__name__)


class Progress:
    """Rates cover the training steps since the last line. Evaluation and the start of a save are left out."""

    def __init__(self, step_passes: Sequence[Pass], peak_flops: float, last_step: int):
        self._passes = step_passes
        self._peak_flops = peak_flops
        self._last_step = last_step
        self._reset(time.monotonic())

    def add(self, metrics: Mapping[str, float], input_wait: float) -> None:
        workload = Workload(*(metrics[name] for name in Workload._fields))
        self._steps += 1
        self._waited += input_wait
        self._tokens += workload.tokens
        self._flops += passes.flops(self._passes, workload)

    def leave_out(self, seconds: float) -> None:
        self._since += seconds

    def line(self, step: int, metrics: Mapping[str, float], ended: float, steps_left: float | None) -> dict[str, float]:
        """Logs a progress line and returns its values. `steps_left` is in steps that cost as much as the last one."""
        seconds = max(ended - self._since, 1e-6)
        values = {name: value for name, value in metrics.items() if name not in _NOT_LOGGED}
        values["tokens_per_second"] = self._tokens / seconds
        values["mfu"] = self._flops / seconds / self._peak_flops
        values["input_wait"] = min(self._waited / seconds, 1.0)
        if steps_left is None:
            ending = "includes start-up"
        else:
            ending = f"{datetime.timedelta(seconds=round(steps_left * seconds / self._steps))} left"
        log.info(
            f"step {step:,}/{self._last_step:,}  loss {values['loss']:.4f}  rate {values['learning_rate']:.2e}  "
            f"{values['tokens_per_second']:,.0f} tokens/s  MFU {values['mfu']:.1%}  "
            f"input wait {values['input_wait']:.1%}  {ending}"
        )
        self._reset(ended)
        return values

    def _reset(self, since: float) -> None:
        self._since = since
        self._steps = 0
        self._waited = self._tokens = self._flops = 0.0
