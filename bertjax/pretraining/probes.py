"""Scores a run's `probes` at each evaluation, with the weights where they are. Training is only read from."""

import dataclasses
import functools
import logging
import math
from collections.abc import Mapping

from jax.sharding import Mesh

from bertjax.errors import UserError
from bertjax.inference.runner import Network
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.model.config import ModelConfig
from bertjax.model.parameters import Params
from bertjax.pretraining.recipe import Recipe
from bertjax.probing.probe import CHUNK_TOKENS, LENGTH, NotFinite, Probe
from bertjax.text.tokenizer import Tokenizer

PREFIX = "probe/"  # Of their splits in metrics.jsonl.
SHARE = "share_scored"  # In their lines there: what `Probe.sample` was given.
# Of the run's arithmetic. Scoring is less efficient than training, and this keeps it under 3% of the time.
_BUDGET = 0.008

log = logging.getLogger(__name__)


def check(probes: Mapping[str, Probe], recipe: Recipe) -> None:
    """Refuses probes that this run's model could not answer."""
    if not probes or "masked_lm" in recipe.phases[-1].objective.shapes():
        return
    for name, probe in probes.items():
        if probe.needs_head:
            raise UserError(
                f"The probe {name} needs a masked-LM head, which this objective does not train. Give it labelled files."
            )


@dataclasses.dataclass
class _Weights:
    """What a probe uses of a model."""

    bundle: Bundle
    network: Network
    chunk_tokens: int = CHUNK_TOKENS


class RunProbes:
    """Every host must make one, and call it at the same steps."""

    def __init__(
        self, probes: Mapping[str, Probe], tokenizer: Tokenizer, recipe: Recipe, eval_every: int, mesh: Mesh, dtype: str
    ):
        """Cuts each probe to a sample that the run can afford at each evaluation, and that stays the same."""
        model, steps = recipe.phases[-1].model, recipe.phases[-1].stop
        evaluations = len(recipe.phases) + 1 + (steps // eval_every if eval_every else 0)
        budget = _BUDGET * sum(phase.steps * phase.step_flops() for phase in recipe.phases) / evaluations
        self._shares, self._probes = {}, {}
        for name, probe in probes.items():
            tokens, predictions = probe.cost(Bundle(model, tokenizer))
            flops = model.training_flops(tokens, tokens * LENGTH / 4, predictions) / 3  # The forward pass alone.
            self._shares[name] = share = min(float(f"{budget / len(probes) / max(flops, 1):.2g}"), 1.0)
            self._probes[name] = probe.sample(share)
            self._probes[name].cost(Bundle(model, tokenizer))  # A sample may be unreadable where the whole is not.
            if self._probes[name].describe() != probe.describe():
                log.info("To keep it cheap, the probe %s is cut to %s.", name, self._probes[name].describe())

        @functools.cache
        def weights_for(network: ModelConfig) -> _Weights:
            bundle = Bundle(network, tokenizer)
            return _Weights(bundle, Network(bundle, mesh, dtype))

        self._weights_for = weights_for

    def __call__(self, network: ModelConfig, params: Params) -> dict[str, dict[str, float]]:
        """Returns each probe's scores, by its split. `params` are on the mesh."""
        if not self._probes:
            return {}
        weights = self._weights_for(network)
        weights.network.params = parameters.discriminator_params(params)
        results = {}
        for name, probe in self._probes.items():
            try:
                scores = probe.score(weights).scores()
            except NotFinite:  # Whether the run has diverged is for the loop to say.
                scores = {probe.metric: math.nan}
            results[PREFIX + name] = {probe.metric: scores[probe.metric], **scores, SHARE: self._shares[name]}
        weights.network.params = {}  # The next step overwrites them.
        return results
