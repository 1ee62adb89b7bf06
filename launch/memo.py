"""What this machine remembers of each `up`, so that `status`, `logs` and `down` need only the name."""

import argparse
import json
import os
from contextlib import suppress
from pathlib import Path

from gcloud import LaunchError
from job import check_workdir
from slices import APIS, Slice


def memo_path(name: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "bertjax" / f"{name}.json"


def remember(slice: Slice, workdir: str) -> None:
    memo = {"zone": slice.zone, "project": slice.project, "api": slice.api, "workdir": workdir}
    with suppress(OSError):
        memo_path(slice.name).parent.mkdir(parents=True, exist_ok=True)
        memo_path(slice.name).write_text(json.dumps(memo))


def recall(args: argparse.Namespace) -> list[Slice]:
    """Fills in the flags that were left out, and returns the slices that NAME may stand for."""
    with suppress(OSError, ValueError, KeyError):
        memo = json.loads(memo_path(args.name).read_text())
        if args.zone in (None, memo["zone"]) and args.project in (None, memo["project"]):
            for key, value in memo.items():
                setattr(args, key, getattr(args, key) or value)
    if not args.zone or not args.project:
        raise LaunchError(f"This machine has no record of {args.name!r}. Give --zone and --project.")
    args.workdir = args.workdir and check_workdir(args.workdir)
    return [kind(args.name, args.zone, args.project) for api, kind in APIS.items() if args.api in (None, api)]
