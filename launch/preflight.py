"""Checks that run before anything bills."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import gcloud
from gcloud import LaunchError, say
from job import CHECKOUT, Job, is_shipped

MODEL_KEYS = ("init", "data.vocab")
PATH_KEYS = (*MODEL_KEYS, "data.corpus", "data.store", "data.path")


def check(job: Job, tpu: str) -> dict[str, str]:
    """Refuses a run that does not fit, or names a path that the workers cannot see.

    Returns the gs:// paths that the run reads, each with its config key. Runs no gcloud.
    """
    paths = paths_in_flags(job.overrides)
    if job.is_finetuning:
        say("Fine-tuning has no plan. Only paths given as flags were checked, not those in the config file.")
    elif python := python_with_bertjax():
        paths = {**paths, **plan(python, job, tpu)}
    else:
        say(
            "bertjax is not installed here (`make install`), so nothing checked that the run fits. "
            "Only paths given as flags were checked, not those in the config file."
        )
    entries = [(key, entry) for key, values in paths.items() for entry in values]
    if hidden := [f"  {key}: {entry}" for key, entry in entries if not is_visible(key, entry)]:
        advice = "Copy them to a bucket with `gcloud storage cp --recursive`, and give their gs:// paths."
        raise LaunchError("\n".join(["The workers cannot see these paths:", *hidden, advice]))
    return {location(entry): key for key, entry in entries if key != "data.store" and "gs://" in location(entry)}


def check_inputs_exist(inputs: dict[str, str]) -> None:
    for url, key in inputs.items():
        try:
            # A TF1 checkpoint is named by the prefix of its files.
            gcloud.run(gcloud.list_command(url + "*" if ".ckpt" in url else url))
        except gcloud.NotFound:
            raise LaunchError(f"{key}: {url} does not exist.") from None
        except gcloud.GcloudError as error:
            # The workers have their own account, which may be able to read what this one cannot.
            say(f"Warning: could not check {key}: {error}")


def python_with_bertjax() -> str | None:
    # Importing bertjax proves nothing: it succeeds in the checkout even when no dependency is there.
    python, probe = CHECKOUT / ".venv/bin/python", "import importlib.metadata as m; m.version('bertjax')"
    if python.exists() and subprocess.run([python, "-c", probe], capture_output=True).returncode == 0:
        return str(python)
    return sys.executable if find_spec("bertjax") and find_spec("jax") else None


def plan_arguments(job: Job, tpu: str) -> list[str]:
    config = f"{job.config}{job.config_argument}"
    return ["-m", "bertjax.plan", "--config", config, "--tpu", tpu, "--json", *job.overrides]


def plan(python: str, job: Job, tpu: str) -> dict[str, list[str]]:
    # From the checkout, so that the code that is checked is the code that is shipped.
    done = subprocess.run([python, *plan_arguments(job, tpu)], stdout=subprocess.PIPE, cwd=CHECKOUT)
    if done.returncode:
        raise LaunchError(f"`bertjax plan` refused this run on {tpu}, for the reason above. Nothing was created.")
    try:
        return json.loads(done.stdout)["paths"]
    except (ValueError, KeyError):
        raise LaunchError(f"`bertjax plan --json` printed no paths, but: {done.stdout[:200]!r}") from None


def paths_in_flags(overrides: list[str]) -> dict[str, list[str]]:
    paths = {}
    for flag in overrides:
        key, _, value = flag.removeprefix("--config.").partition("=")
        if key in PATH_KEYS:
            entries = [entry.strip() for entry in value.split(",")] if key == "data.corpus" else [value]
            paths[key] = [entry for entry in entries if entry]
    return paths


def location(entry: str) -> str:
    """Returns the path in a path or in tfds:NAME@DATA_DIR; nothing for data that the workers get by name."""
    return entry.partition("@")[2] if entry.startswith(("tfds:", "builtin:")) else entry


def is_visible(key: str, entry: str) -> bool:
    path = location(entry)
    if not path or path.startswith("gs://"):
        return True
    if key == "data.store" or os.path.isabs(path):  # A store is written by one worker and read by another.
        return False
    if is_shipped(CHECKOUT / path) and ".." not in Path(path).parts:
        return True
    is_name = re.fullmatch(r"\w[-\w.]*(/\w[-\w.]*)?", path) and not re.search(r"\.(txt|json|model)$|\.ckpt", path)
    return key in MODEL_KEYS and bool(is_name) and not os.path.exists(path) and not (CHECKOUT / path).exists()
