"""The weights of a run that has no model folder yet."""

import bisect
import dataclasses
import logging
from typing import Any

from bertjax.interop import tensors
from bertjax.model.config import ModelConfig
from bertjax.system import files

log = logging.getLogger(__name__)


def read(workdir: files.Path, config: ModelConfig) -> tuple[ModelConfig, dict[str, Any]]:
    """The model config that fits the latest checkpoint's weights, and those weights. `config` is the blueprint's."""
    from bertjax.model import parameters
    from bertjax.training import checkpoints

    log.info("%s is unfinished. Using its latest checkpoint.", workdir)
    step, padded = checkpoints.latest_params(workdir / "checkpoints")
    params = parameters.resize_vocabulary(padded, config.vocab_size)
    if config.rotary:
        config = _as_in_its_phase(config, workdir, step)
    return config, tensors.unflatten(tensors.flatten(params))


def _as_in_its_phase(config: ModelConfig, workdir: files.Path, step: int) -> ModelConfig:
    """A phase may have a rotary base of its own."""
    from bertjax.training import phases
    from bertjax.training.workdir import Workdir

    stored = Workdir(workdir).stored_config()
    if stored is None:
        log.warning("%s has lost its config.json, so any rotary base that a later phase set is not known.", workdir)
    if stored is None or "phases" not in stored:
        return config
    shares = [phase["share"] for phase in stored["phases"]]
    stops = stored.get("phase_stops") or phases.stops(shares, stored["steps"])  # The first release did not store them.
    phase = stored["phases"][bisect.bisect_left(stops, step)]
    return dataclasses.replace(config, rope_theta=phase["rope_theta"] or config.rope_theta)
