"""What the families of transformers share. A new family subclasses `TransformersFamily`."""

import abc
import dataclasses
import logging
from collections.abc import Collection
from typing import Any

from bertjax.errors import UserError
from bertjax.interop import config_fields, names, task_classes
from bertjax.interop.bundle import Bundle, SavedTask
from bertjax.interop.config_fields import Fields, ModelFields
from bertjax.interop.families.base import Family
from bertjax.interop.names import Shapes
from bertjax.interop.task_classes import TASK_CLASSES
from bertjax.model.config import ACTIVATIONS, ModelConfig
from bertjax.text.examples import Template

# Our "gelu" is the tanh form, and transformers' is the exact one. A name that is not listed is the same in both.
_THEIR_ACTIVATIONS = {"gelu": "gelu_pytorch_tanh", "gelu_erf": "gelu"}
_OUR_ACTIVATIONS = {
    "gelu": "gelu_erf",
    "gelu_python": "gelu_erf",
    "gelu_pytorch_tanh": "gelu",
    "gelu_python_tanh": "gelu",
    "gelu_new": "gelu",
    "gelu_fast": "gelu",
    "gelu_accurate": "gelu",
    "swish": "silu",
}
# These change nothing in a family that has no rotary positions and no local layers.
WITHOUT_EFFECT = ("rope_theta", "local_rope_theta", "global_every")
# No family has a field for these, and none needs one to give the same results. They are kept under our key.
_ONLY_IN_TRAINING = ("attention_output_dropout_prob",)

log = logging.getLogger(__name__)


class TransformersFamily(Family):
    """A subclass gives the attributes without a value, `read_settings`, `write_fields` and `tensors`.

    The other attributes and methods are as BERT has them, and are there to be overridden.
    """

    title: str  # In messages.
    class_stem: str  # "Bert" in "BertForMaskedLM".
    # How the encoder's tensor names start in a file of the encoder alone, which leaves out `encoder_prefix`.
    bare_starts: tuple[str, ...]

    # The encoders that it can express. A field of `ModelConfig` that is in neither of these must have its default, so
    # a field that is added for one family needs no edit to the others.
    fixed: ModelFields  # These must have the given values.
    free: tuple[str, ...]  # These may have any.
    above_zero: tuple[str, ...] = ()  # Those of `free` that may not be 0.

    # The parts that its models may have. One that `tensors` does not list keeps our names, which transformers ignores.
    parts = frozenset(
        {"encoder", "transform", "masked_lm", "pooler", "next_sentence", "discriminator", "classifier", "span"}
    )
    poolings: tuple[str, ...] = ("cls",)
    tasks: Collection[str] = tuple(TASK_CLASSES)  # Those that it has a class for.

    # What each family says for itself.

    @abc.abstractmethod
    def read_settings(self, fields: Fields, source: object) -> ModelFields:
        """What config.json says about the encoder, beyond `fixed`. Refuses what bertjax cannot follow."""

    @abc.abstractmethod
    def write_fields(self, bundle: Bundle) -> Fields:
        """The reverse of `read_settings`. What does not read back equal is kept under our key."""

    def read_pooling(self, fields: Fields) -> str:
        """Which of `poolings` its classifier uses."""
        return "cls"

    def part_before_output(self, pools: bool) -> str:
        """The part whose result a task's output layer reads."""
        return "pooler" if pools else "encoder"

    def pretraining_class(self, bundle: Bundle) -> str:
        """The ending of the class's name, for a model with no task."""
        return "ForMaskedLM" if "masked_lm" in bundle.params else "Model"

    def shapes(self, config: ModelConfig, task: SavedTask | None) -> Shapes:
        return names.standard_shapes(config, task_classes.classifier_outputs(task))

    # Which models it can express.

    def can_express(self, bundle: Bundle) -> bool:
        return not self.changes_needed(bundle.config) and self.head_problem(bundle) is None

    def changes_needed(self, config: ModelConfig) -> list[str]:
        """The config keys that keep it from expressing an encoder, each with the value that it would need."""
        wanted = dict(self.fixed)
        for field in dataclasses.fields(config):
            if field.name not in (*self.free, *_ONLY_IN_TRAINING):
                wanted.setdefault(field.name, field.default)
        changes = [f"model.{name}={value}" for name, value in wanted.items() if getattr(config, name) != value]
        return changes + [f"model.{name} above 0" for name in self.above_zero if not getattr(config, name)]

    def head_problem(self, bundle: Bundle) -> str | None:
        """Why none of its classes has a model's heads, or None if one does."""
        task = bundle.task
        # Without a task, a part that a user has added keeps its own names, and transformers loads the rest.
        added = {name for name, part in bundle.params.items() if isinstance(part, dict)} - TransformersFamily.parts
        if unknown := sorted(bundle.params.keys() - self.parts - (set() if task else added)):
            return f"no transformers class has the part {', '.join(unknown)}"
        if task is None:
            return None
        if task.kind not in TASK_CLASSES:
            return f"no transformers class has the task {task.kind}"
        if task.kind not in self.tasks:
            return f"transformers has no {self.class_stem}{TASK_CLASSES[task.kind].ending}"
        pooling = task.settings.get("pooling", "cls")
        if TASK_CLASSES[task.kind].pools and pooling not in self.poolings:
            return f"its transformers class has no {pooling} pooling"
        if not self._reads_usual_features(bundle, task):
            return "its head reads other features than the transformers class does"
        return None

    def _reads_usual_features(self, bundle: Bundle, task: SavedTask) -> bool:
        if task.settings.get("features", "last") != "last":
            return False
        if not bundle.params:  # There are no weights to judge by.
            return True
        task_class = TASK_CLASSES[task.kind]
        if self.part_before_output(task_class.pools) not in bundle.params:
            return False
        input_width = len(bundle.params[task_class.part]["kernel"])
        return input_width == bundle.config.hidden_size

    # config.json, in both directions.

    def read_config(self, fields: Fields, source: object) -> ModelConfig:
        settings = self.fixed | self.read_settings(fields, source)
        require(fields, source, quantization_config=None, pruned_heads={}, is_causal=settings.get("causal", False))
        return config_fields.model_config(settings, fields, source)

    def read_task(self, fields: Fields, source: object) -> SavedTask | None:
        kind = task_classes.read_kind(fields)
        if kind is None:
            return None
        task = config_fields.stored_task(fields)
        if task is None or task.kind != kind:
            task = SavedTask(kind)
        if TASK_CLASSES[kind].has_labels:
            task = task_classes.with_labels(task, fields)
            if task is None:
                log.warning("Leaving out the head of %s: its labels are not exclusive classes.", source)
                return None
        pooling = self.read_pooling(fields)
        if TASK_CLASSES[kind].pools and pooling != task.settings.get("pooling", "cls"):
            task = dataclasses.replace(task, settings=task.settings | {"pooling": pooling})
        return task

    def write_config(self, bundle: Bundle) -> Fields:
        task = bundle.task
        ending = TASK_CLASSES[task.kind].ending if task else self.pretraining_class(bundle)
        fields: Fields = {
            "architectures": [self.class_stem + ending],
            "dtype": "float32",
            "pad_token_id": bundle.tokenizer.pad_id,
            "model_type": self.model_type,
            **self.write_fields(bundle),
        }
        if task:
            fields |= task_classes.write_labels(task)
        read_back = self.read_config(fields, "config.json")
        fields[config_fields.OUR_KEY] = config_fields.our_entry(bundle, read_back)
        return fields

    # Tensor names.

    def is_our_name(self, name: str) -> bool:
        return "/" in name and not name.startswith("encoder/")

    def standard_name(self, name: str) -> str:
        name = name.replace("LayerNorm.gamma", "LayerNorm.weight")
        name = name.replace("LayerNorm.beta", "LayerNorm.bias")
        if name.startswith(self.bare_starts):
            return self.encoder_prefix + name
        return self._swapped_output_biases().get(name, name)

    def _swapped_output_biases(self) -> dict[str, str]:
        """The masked-LM bias and its tied copy, each under the other's name, so that the copy is the one that is read.

        A file may hold both with different values, as albert-base-v2 does. transformers then computes with the copy.
        """
        biases = {copy: original for copy, original in self.tied.items() if copy.endswith(".bias")}
        return biases | {original: copy for copy, original in biases.items()}


def read_activation(fields: Fields, source: object, key: str = "hidden_act", default: str = "gelu") -> str:
    """Our name for the activation under `key`."""
    theirs = fields.get(key, default)
    ours = _OUR_ACTIVATIONS.get(theirs, theirs) if isinstance(theirs, str) else None
    if ours is None or ours not in ACTIVATIONS:
        raise UserError(f"{source} has {key}={theirs!r}, an activation that bertjax lacks. Run it with transformers.")
    return ours


def read_rotary_base(fields: Fields, source: object, default: float) -> float:
    """Returns the rotary base. Refuses scaled positions, and heads that do not add up to the hidden size."""
    hidden, heads = fields.get("hidden_size", 768), fields.get("num_attention_heads", 12)
    if isinstance(hidden, int) and isinstance(heads, int) and heads > 0:  # `ModelConfig` refuses any others.
        require(fields, source, head_dim=hidden // heads)
    require(fields, source, rope_scaling=None)
    rope = fields.get("rope_parameters") or {}  # As transformers 5 writes it.
    require(rope, source, rope_type="default")
    return rope.get("rope_theta") or fields.get("rope_theta") or default


def require_exact_gelu(fields: Fields, source: object) -> None:
    """Refuses an activation other than the exact GELU.

    For a family whose masked-LM head has that activation whatever the config says. Ours has the encoder's.
    """
    if read_activation(fields, source) != "gelu_erf":
        require(fields, source, hidden_act="gelu")


def their_activation(name: str) -> str:
    return _THEIR_ACTIVATIONS.get(name, name)


def write_first_and_last_ids(template: Template) -> Fields:
    """Returns config.json's ids of an example's first and last tokens.

    transformers' defaults for these are ids of the released vocabulary.
    """
    return {"bos_token_id": template.before[0], "eos_token_id": template.after[-1] if template.after else None}


def require(fields: Fields, source: object, **supported: Any) -> None:
    """Refuses a config that gives any of these fields another value."""
    for name, value in supported.items():
        if fields.get(name) not in (None, value):
            raise UserError(
                f"{source} has {name}={fields[name]!r}; bertjax has only {value!r}. Run it with transformers."
            )
