"""`bertjax.fit`: what the commands `train` and `finetune` do, for a notebook or another program."""

import copy
import os
from typing import Any

import jax

from bertjax.config import finetuning as finetuning_config
from bertjax.config import pretraining as pretraining_config
from bertjax.config.defaults import with_tables_saved
from bertjax.errors import UserError
from bertjax.finetuning.settings import Glue
from bertjax.inference.model import Model, load
from bertjax.system import cluster, files, hosts, process
from bertjax.training import metrics
from bertjax.training.workdir import Workdir, keeping_to_its_commits


def fit(config: Any, workdir: files.PathLike, on_metrics: metrics.Listener | None = None) -> Model:
    """Pre-trains or fine-tunes, as `config` says, and returns the model. Calling it again resumes.

    `config` is a ConfigDict, such as `bertjax.config.stock("tiny.py")` with some keys changed. `on_metrics` gets each
    new line of metrics.jsonl as a dict; if it raises, the run is saved, and `fit` raises the same.

    Bad input and a run that diverges raise `bertjax.UserError`. An interrupt saves the run and then raises
    KeyboardInterrupt. SIGTERM saves it too, and raises `bertjax.Retry`, as does a bucket that stays out of reach.
    """
    _check_arguments(config, workdir, on_metrics)
    config = copy.deepcopy(config)  # Another thread, or the next cell, may go on changing the caller's.
    folder = files.absolute(workdir)
    with process.as_guest(), metrics.listening(on_metrics):
        _check_machine()
        with keeping_to_its_commits(folder):
            _train(config, folder)
        return load(Workdir(folder).model)


def _check_arguments(config: Any, workdir: Any, on_metrics: Any) -> None:
    if not (hasattr(config, "lock") and "flags" in config):
        raise UserError(
            f"fit takes one of bertjax's configs, and this {type(config).__name__} is none. Start from a shipped one, "
            'as in bertjax.config.stock("tiny.py"), or run a file of yours with bertjax.config.load(FILE).'
        )
    if not (isinstance(workdir, str | os.PathLike) and os.fspath(workdir)):
        raise UserError(f'workdir={workdir!r} is not a path. Name a folder for the run, such as "runs/first".')
    if not (on_metrics is None or callable(on_metrics)):
        raise UserError(f"on_metrics={on_metrics!r} is not a function.")


def _check_machine() -> None:
    cluster.require_libtpu()
    cluster.require_accelerator()
    if jax.process_count() != hosts.count():
        raise UserError(
            f"This is one of {jax.process_count()} hosts, and they have not been joined. On each, call "
            "jax.distributed.initialize() before fit; or use the command, which does that."
        )


def _train(config: Any, folder: files.Path) -> None:
    # Only as a guest, since importing Orbax would otherwise give the program's root logger a handler.
    from bertjax.finetuning import sweeps
    from bertjax.pretraining.run import pretrain

    if "task" not in config:
        pretrain(pretraining_config.check(config, folder), folder)
        return
    plan = finetuning_config.check(with_tables_saved(config, folder), workdir=folder)
    if isinstance(plan, Glue):
        raise UserError(
            "fit returns one model, and sweep.glue_tasks makes one for each task. Call fit with each task's own "
            'config, such as stock("finetune/mrpc.py"), or run this one with `bertjax finetune`.'
        )
    sweeps.run(plan, folder)
