"""The keys that every run has, those of pre-training, and their defaults."""

import copy
import dataclasses
import hashlib
import io
import logging
import os
from typing import Any

from ml_collections import ConfigDict
from ml_collections.config_dict import placeholder

from bertjax.config import keys
from bertjax.errors import UserError
from bertjax.model.config import ModelConfig
from bertjax.system import files, hosts

_SPLIT_KEYS = ("path", "dev", "test")
_FILE_KEYS = (*_SPLIT_KEYS, "train", "extra", "corpus", "vocab")

log = logging.getLogger(__name__)


def common_defaults() -> ConfigDict:
    """The keys that pre-training and fine-tuning share. Add to it, then `lock()` it."""
    config = ConfigDict(
        {
            "seed": 0,
            "init": "",
            "batch_size": 256,
            "learning_rate": 1e-4,
            "warmup": 0.01,
            "decay": "linear",
            "cooldown": 0.2,
            "optimizer": {
                "name": "bert_adam",
                "beta1": 0.9,
                "beta2": 0.999,
                "epsilon": 1e-6,
                "weight_decay": 0.01,
                "clip_norm": 1.0,
            },
            # An unset key comes from `init`, or else from ModelConfig.
            "model": {field.name: placeholder(field.type) for field in dataclasses.fields(ModelConfig)},
            "mesh": {"data": -1, "fsdp": 1, "model": 1},
            "accumulation": 0,
            "remat": False,
            "precision": "auto",
            "attention": "auto",
            "layers": "auto",
            "max_skipped_steps": 50,
            "log_every": 100,
            "eval_every": 10_000,
            "checkpoint_every": 10_000,
            "checkpoint_minutes": 15.0,
            "keep_checkpoints": 3,
            "keep_every": 0,
            "hang_minutes": 30.0,
            "profile_steps": 0,
            "trackers": (),
            **keys.BOOKKEEPING,
        }
    )
    config.data = DataKeys(
        {"lowercase": placeholder(bool), "strip_accents": placeholder(bool), "encoding": "utf-8", "pack": True}
    )
    return config


def pretraining_defaults() -> ConfigDict:
    """The paper's recipe for BERT-Base, without a corpus."""
    config = common_defaults()
    config.update(
        objective="masked_lm",
        generator=ConfigDict({"width": 0.25, "depth": 1.0, "sharing": "tied", "init": ""}),
        discriminator_weight=50.0,
        teacher="",
        distill=ConfigDict(
            {
                "method": "outputs",
                "copy_layers": True,
                "temperature": 2.0,
                "soft_weight": 5.0,
                "masked_lm_weight": 2.0,
                "cosine_weight": 1.0,
                "relation_heads": 0,
                "teacher_layer": placeholder(int),
            }
        ),
        steps=1_000_000,
        phases=(phase(128, share=0.9), phase(512, share=0.1)),
        schedule_per_phase=False,
        next_sentence=True,
        z_loss=0.0,
        bert_config="",
        wire_heads=False,
        resume_from="",
        keep_best=True,
        probes=(),
        average=ConfigDict({"checkpoints": 1, "span": 0.05}),
        masking=ConfigDict({"rate": 0.15, "mask": 0.8, "random": 0.1, "keep": 0.1, "whole_word": False, "ngram": 1}),
    )
    config.masking.final_rate = 0.0
    config.data.update(
        corpus="",
        layout="auto",
        text_key="text",
        all_files=False,
        weights=(),
        vocab="",
        vocab_size=30522,
        tokenizer="wordpiece",
        store="",
        examples="pairs",
        short_seq_prob=0.1,
        held_out=0.01,
        score_repeats=False,
        eval_rows=2048,
        shuffle=True,
        parallel=True,
    )
    return keys.mark_as_shipped(config.lock())


def phase(length: int, share: float = 1.0, **settings: Any) -> ConfigDict:
    """A share of the run's steps at one length. The unset keys fall back on the run's."""
    config = ConfigDict({"length": length, "share": float(share), "batch_scale": 1.0, "rate_scale": 1.0})
    config.update({key: placeholder(float) for key in ("warmup", "mask_rate", "rope_theta")})
    config.update(causal=placeholder(bool), weights=placeholder(tuple))
    config.lock().update(settings)
    return config


class DataKeys(ConfigDict):
    """The `data` section. From Python it also takes path objects, and for a split a DataFrame or a Dataset."""

    def __setitem__(self, key: str, value: Any) -> None:
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        if key not in _FILE_KEYS or key not in self or self.get_type(key) is not str or value is None:
            super().__setitem__(key, value)
            return
        if not isinstance(value, str) and not (key in _SPLIT_KEYS and hasattr(value, "to_parquet")):
            table = ", a pandas DataFrame or one split of a dataset" if key in _SPLIT_KEYS else ""
            raise UserError(
                f"data.{key} takes a path{table}, and this is a {type(value).__name__}. Save it to a file, such as "
                "one of JSON lines or Parquet, and give that file's name."
            )
        with self.ignore_type():
            super().__setitem__(key, value)

    def get_type(self, key: str) -> Any:
        return str if key in _SPLIT_KEYS else super().get_type(key)


def with_tables_saved(config: ConfigDict, workdir: files.PathLike) -> ConfigDict:
    """Returns `config` with a file in `workdir`/data for each table in memory, so that the run can be read again."""
    keys = [key for key in _SPLIT_KEYS if hasattr(config.data.get(key), "to_parquet")]
    if not keys:
        return config
    saved = copy.deepcopy(config)
    for key in keys:
        saved.data[key] = _save(config.data[key], key, files.absolute(workdir) / "data")
    return saved


def _save(table: Any, key: str, folder: files.Path) -> str:
    """The file is named for its content, so that another table never replaces the one that a run began with."""
    import pyarrow

    stream = io.BytesIO()
    try:
        table.to_parquet(stream)
    except (pyarrow.ArrowException, ValueError) as error:
        raise UserError(f"The table in data.{key} cannot be saved: {error}. Give each column one type.") from error
    content = stream.getvalue()
    file = folder / f"{'train' if key == 'path' else key}-{hashlib.sha256(content).hexdigest()[:12]}.parquet"
    hosts.first(lambda: files.write_bytes(file, content))
    log.info("The table in data.%s is saved as %s.", key, file)
    return str(file)
