"""What pre-training asks of an objective."""

import abc
import dataclasses
import functools
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

from bertjax.data.sampling.recipe import RowRecipe
from bertjax.interop.bundle import Bundle, History
from bertjax.model import parameters
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.parameters import Params
from bertjax.text.tokenizer import Tokenizer
from bertjax.training.loss import Loss
from bertjax.training.step_cost import Pass

MODEL = "model"  # The workdir's folder for the finished model.


@dataclasses.dataclass(frozen=True, eq=False)
class Companion:
    """A model other than `init` that an objective's key names, such as a teacher. Its weights load on first use."""

    name: str  # The MODEL, as the config gives it.
    config: ModelConfig
    load: Callable[[], Params]
    family: str | None = None
    history: History = History()

    @functools.cached_property
    def params(self) -> Params:
        """Returns its NumPy parameters, with the padded vocabulary."""
        return parameters.resize_vocabulary(self.load(), self.config.padded_vocab_size)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Returns a hash of its weights and its network's fields, without those at their defaults."""
        defaults = dataclasses.asdict(ModelConfig())
        own = {name: value for name, value in dataclasses.asdict(self.config).items() if value != defaults[name]}
        network = zlib.crc32(json.dumps(own, sort_keys=True).encode())
        return f"{parameters.checksum(self.params)}-{network:08x}"


@dataclasses.dataclass(frozen=True)
class Objective(abc.ABC):
    """One phase's objective."""

    model: ModelConfig
    asked_rows: RowRecipe  # As the `data.*` and `masking.*` keys describe them.
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # The values of `keys`.
    companions: Mapping[str, Companion] = dataclasses.field(default_factory=dict)  # By the keys that name them.

    name: ClassVar[str]  # Its value of the config key `objective`.
    keys: ClassVar[tuple[str, ...]] = ()  # The top-level config keys that not every objective reads.
    folders: ClassVar[tuple[str, ...]] = (MODEL,)  # Those that `export` fills.

    @classmethod
    def companion_names(cls, options: Mapping[str, Any]) -> dict[str, str]:
        """The value of each dotted key that names a MODEL. Those that are not empty are opened as `companions`."""
        return {}

    def check(self) -> None:  # noqa: B027
        """Refuses settings that it cannot follow."""

    def unused_keys(self) -> dict[str, str]:
        """Patterns of dotted keys that have no effect here, each with the reason. A user who sets one is refused."""
        return {}

    @property
    def rows(self) -> RowRecipe:
        """What its batches hold: any `RowRecipe`. Whatever else it needs of a batch, its loss computes."""
        return self.asked_rows

    @property
    def z_loss(self) -> float:
        """Returns `Loss.z_loss`. An objective with a softmax over the vocabulary lists that key in `keys`."""
        return self.options.get("z_loss", 0.0)

    @property
    def passes(self) -> Sequence[Pass]:
        """What a step costs."""
        return [Pass(self.model)]

    @property
    def judged_by(self) -> str | None:
        """The held-out metric that says whether a model has got worse, or None if none compares from step to step."""
        return "loss"

    @property
    def borrows_embeddings(self) -> bool:
        """Whether a run without `init` takes its first embeddings from a companion, and not at random."""
        return False

    @abc.abstractmethod
    def shapes(self) -> Params:
        """The parameters that it trains, as `ShapeDtypeStruct`s."""

    @abc.abstractmethod
    def loss(self, execution: Execution) -> Loss:
        """A loss whose parameters are those of `shapes` and of `constants` together."""

    def initial_params(self, given: Params | None, seed: int) -> Params:
        """NumPy parameters for step 0. `given` are those of `init`."""
        return parameters.start_from(given, self.shapes(), self.model, seed)

    @functools.cached_property
    def constants(self) -> Params:
        """NumPy parameters that the loss only reads, such as a teacher's. They are never saved or exported."""
        return {}

    def constant_shapes(self) -> Params:
        """`constants`, or their `ShapeDtypeStruct`s where those are known without loading anything."""
        return self.constants

    def fingerprints(self) -> dict[str, str]:
        """Returns a hash for each of its keys that names files, so that a resumed run notices a change."""
        return {key: companion.fingerprint for key, companion in self.companions.items()}

    def export(self, params: Params, tokenizer: Tokenizer) -> dict[str, Bundle]:
        """The finished models for each of `folders`, which includes `MODEL`, from the trained NumPy parameters."""
        unpadded = parameters.resize_vocabulary(params, self.model.vocab_size)
        return {MODEL: Bundle(self.model, tokenizer, unpadded)}
