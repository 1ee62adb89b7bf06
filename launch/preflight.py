"""Checks that run before anything bills."""

import json
import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import gcloud
from gcloud import LaunchError, say
from job import CHECKOUT, Job, is_shipped
from slices import Request, Slice

MODEL_KEYS = ("init", "data.vocab", "teacher", "generator.init", "task.miner")
PATH_KEYS = (*MODEL_KEYS, "resume_from", "data.corpus", "data.store", "data.path", "probes")
PLAN_NEEDS = ("jax", "flax", "ml_collections", "etils", "orbax")
WILDCARD = re.compile(r"[*?[]")
AT_STEP = re.compile(r"/*@(\d+)$")
HUB_NAME = re.compile(r"(?:(?P<owner>\w[-\w.]*)/)?\w[-\w.]*(?P<revision>@\w[-\w./]*)?")

ADDRESS_QUOTA = "IN_USE_ADDRESSES"
ADDRESS_ADVICE = (
    f"Each host takes an external address. Raise the region's {ADDRESS_QUOTA} quota, or do without: set up Cloud NAT, "
    "and add `--tunnel-through-iap -- --internal-ips` (`--no-address` with --api group)."
)


class Inputs(NamedTuple):
    """What a run reads."""

    in_buckets: dict[str, str]  # Each gs:// path, with its config key.
    on_hub: list[str]  # Hugging Face names.


def check(job: Job, tpu: str) -> Inputs:
    """Refuses a run that does not fit, or names a path that the workers cannot see. Runs no gcloud."""
    paths = paths_in_flags(job.overrides)
    refuse_trackers([flag for flag in job.overrides if re.match(r"--config\.trackers=.*\w", flag)])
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
    return Inputs(
        in_buckets={
            location(entry): key for key, entry in entries if key != "data.store" and "gs://" in location(entry)
        },
        on_hub=[entry for key, entry in entries if is_hub_name(key, entry)],
    )


def check_inputs_exist(inputs: dict[str, str]) -> None:
    for url, key in inputs.items():
        try:
            found = gcloud.matches(listing_for(url, key))
        except gcloud.GcloudError as error:
            # The workers have their own account, which may be able to read what this one cannot.
            say(f"Warning: could not check {key}: {error}")
            continue
        if not WILDCARD.search(url):
            if not found:
                raise LaunchError(f"{key}: {url} does not exist.")
        elif all(is_hidden(match) for match in found):
            hint = " ** stands for any folders only between slashes, as in /**/*.txt." if "**" in url else ""
            raise LaunchError(f"{key}: {url} matches nothing, or only hidden files.{hint}")


def listing_for(url: str, key: str) -> str:
    """Returns what to ask gcloud for, so that it finds what the trainer will."""
    if key in MODEL_KEYS and ".ckpt" in url:
        return f"{url}*"  # A TF1 checkpoint is named by the prefix of its files.
    if key in (*MODEL_KEYS, "resume_from") and AT_STEP.search(url):
        return AT_STEP.sub(r"/checkpoints/\1", url)
    # For gcloud ** always crosses folders. In a glob it does so only as a whole part of the path.
    parts = [part if part == "**" else re.sub(r"\*+", "*", part) for part in url.split("/")]
    return "/".join(parts)


def is_hidden(url: str) -> bool:
    """Whether the trainer skips a match. gcloud ends a matching folder's line with "/:"."""
    name = url.removesuffix(":").rstrip("/").rpartition("/")[2]
    return name.startswith((".", "~$")) or name.endswith("~")


def check_addresses(slice: Slice, request: Request) -> None:
    """Google finds a lack of addresses only after the wait for capacity."""
    if not request.takes_external_addresses:
        return
    try:
        region = gcloud.describe(slice.region_command) or {}
    except gcloud.GcloudError as error:
        say(f"Warning: could not check the quota of external addresses: {error}")
        return
    for quota in region.get("quotas", []):
        if quota.get("metric") != ADDRESS_QUOTA:
            continue
        hosts, limit, used = request.tpu.hosts, int(quota["limit"]), int(quota.get("usage", 0))
        facts = f"{request.tpu.name} has {hosts} hosts, and {slice.region} allows {limit} external addresses"
        if hosts > limit:
            raise LaunchError(f"{facts}. Nothing was created. {ADDRESS_ADVICE}")
        if hosts > limit - used:  # They may be free again by the time that capacity comes.
            say(f"Warning: {facts}, of which {used} are in use. {ADDRESS_ADVICE}")


def python_with_bertjax() -> str | None:
    # Importing bertjax proves nothing: it succeeds in the checkout even when no dependency is there.
    probe = "import importlib.metadata as m; m.version('bertjax')"
    own = CHECKOUT / ".venv/bin/python"
    if own.exists() and subprocess.run([own, "-c", probe], capture_output=True).returncode == 0:
        return str(own)
    return sys.executable if all(map(find_spec, PLAN_NEEDS)) else None


def plan_arguments(job: Job, tpu: str) -> list[str]:
    config = f"{job.config}{job.config_argument}"
    return ["-m", "bertjax.plan", "--config", config, "--tpu", tpu, "--json", *job.overrides]


def plan(python: str, job: Job, tpu: str) -> dict[str, list[str]]:
    # From the checkout, so that the code that is checked is the code that is shipped.
    done = subprocess.run([python, *plan_arguments(job, tpu)], stdout=subprocess.PIPE, cwd=CHECKOUT)
    if done.returncode:
        raise LaunchError(f"`bertjax plan` refused this run on {tpu}, for the reason above. Nothing was created.")
    try:
        planned = json.loads(done.stdout)
        paths = planned["paths"]
    except (ValueError, KeyError):
        raise LaunchError(f"`bertjax plan --json` printed no paths, but: {done.stdout[:200]!r}") from None
    refuse_trackers(planned.get("trackers", []))
    return paths


def refuse_trackers(asked: list[str]) -> None:
    if asked:
        raise LaunchError(
            "The workers get neither a tracker's client nor your login to it, so leave the key trackers unset. "
            "TensorBoard can follow the run in WORKDIR/tensorboard. Nothing was created."
        )


def paths_in_flags(overrides: list[str]) -> dict[str, list[str]]:
    paths = {}
    for flag in overrides:
        key, _, value = flag.removeprefix("--config.").partition("=")
        if key in PATH_KEYS:
            entries = [entry.strip() for entry in value.split(",")] if key in ("data.corpus", "probes") else [value]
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
    return is_hub_name(key, path)


def is_hub_name(key: str, entry: str) -> bool:
    """Whether the trainer would take this for a model on Hugging Face. It would not take a mistyped runs/x for one."""
    name = HUB_NAME.fullmatch(entry)
    if key not in MODEL_KEYS or not name or re.search(r"\.(txt|json|model)$|\.ckpt|@\d{1,18}$", entry):
        return False
    if os.path.exists(entry) or (CHECKOUT / entry).exists():
        return False
    owner = name["owner"]
    return bool(name["revision"]) or not owner or not (owner == "runs" or os.path.isdir(owner))
