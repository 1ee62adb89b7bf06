"""Trains on a Cloud TPU slice, from its creation to its deletion. Needs Python 3.10 and gcloud; see docs/launcher.md.

python launch/tpu.py up large --tpu v4-128 --zone us-central2-b --project my-project --spot \\
    --config configs/large.py --workdir gs://my-bucket/large
"""

import argparse
import json
import math
import os
import shlex
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

import driver
import gcloud
import preflight
from gcloud import GcloudError, LaunchError, say
from hardware import Hardware
from job import Job, check_workdir
from records import FINISHED, Launch, newest_step
from slices import ABSENT, APIS, READY, Request, Slice, State

# The launcher finds, counts and recognises its slice by these, so they cannot be changed after `--`.
OWN_GCLOUD_FLAGS = (
    "--accelerator-type",
    "--async",
    "--description",
    "--machine-type",
    "--node-count",
    "--node-id",
    "--node-prefix",
    "--project",
    "--zone",
)


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"{text} is not a whole number from 0 up")
    return int(text)


def parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    verbs = parser.add_subparsers(dest="verb", required=True)
    commands = {}
    for verb, summary in {
        "up": "create a slice, train on it and delete it; or rejoin a run",
        "status": "say whether the slice is billing and how far the run has come",
        "logs": "print a worker's log, also after the slice has gone",
        "down": "stop the run and delete what `up` created",
    }.items():
        add = commands[verb] = verbs.add_parser(verb, help=summary, description=summary, allow_abbrev=False)
        remembered = None if verb == "up" else "default: as in the last `up` of this name on this machine"
        add.add_argument("name", metavar="NAME", help="the slice's name")
        add.add_argument("--zone", required=verb == "up", help=remembered)
        add.add_argument("--project", required=verb == "up", help=remembered)
        add.add_argument("--workdir", required=verb == "up", help=remembered or "gs://BUCKET/FOLDER")
        add.add_argument(
            "--api", choices=APIS, help=remembered or "queued resource (default), or instance group (TPU7x)"
        )
        add.add_argument("--dry-run", action="store_true", help="print the commands, and run no gcloud")
        add.add_argument("--poll", type=positive, default=20, metavar="SECONDS", help="between checks (default 20)")
        add.add_argument(
            "--patience", type=positive, default=600, metavar="SECONDS", help="the unit of all timeouts (default 600)"
        )
    up = commands["up"]
    up.epilog = (
        "--config.KEY=VALUE goes to the trainer. Flags after -- go to the gcloud command that creates the slice."
    )
    up.add_argument("--tpu", required=True, metavar="TYPE", help="such as v4-128, v5e-64, v6e-16 or tpu7x-32")
    up.add_argument("--config", required=True, metavar="FILE")
    up.add_argument("--spot", action="store_true", help="use capacity that can be preempted")
    up.add_argument("--retries", type=count, default=5, help="in a row that save no new checkpoint (default 5)")
    up.add_argument("--max-wait", type=positive, default=math.inf, metavar="SECONDS", help="for a slice's capacity")
    up.add_argument("--tunnel-through-iap", action="store_true", help="for workers with no external address")
    commands["logs"].add_argument("--worker", type=count, default=0, help="default 0")

    # Split by hand, since argparse takes an unknown flag that holds a space for a positional argument.
    split = argv.index("--") if "--" in argv else len(argv)
    overrides = [word for word in argv[:split] if word.startswith(("--config.", "--noconfig."))]
    args, unknown = parser.parse_known_args([word for word in argv[:split] if word not in overrides])
    args.overrides, args.gcloud_flags = overrides, argv[split + 1 :]
    if args.verb != "up":
        unknown += overrides + args.gcloud_flags
    if unknown:
        hint = ". Write config flags as --config.KEY=VALUE, and gcloud's after --" if args.verb == "up" else ""
        commands[args.verb].error(f"unrecognized arguments: {shlex.join(unknown)}{hint}")
    for flag in args.gcloud_flags:
        if flag.split("=")[0] in OWN_GCLOUD_FLAGS:
            up.error(f"the launcher decides on {flag.split('=')[0]}, so it cannot follow --")
    return args


def memo_path(name: str) -> Path:
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "bertjax" / f"{name}.json"


def remember(slice: Slice, workdir: str) -> None:
    """Lets `status`, `logs` and `down` be given only the name."""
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


def find(candidates: list[Slice]) -> tuple[Slice, State]:
    problem = None
    for slice in candidates:
        try:
            if (state := slice.state()).phase != ABSENT:
                return slice, state
        except GcloudError as error:  # A project may have only one of the two APIs enabled.
            problem = error
    if problem:
        raise LaunchError(f"Could not tell whether {slice.name} exists: {problem}")
    return slice, state  # An instance group, if that is a candidate: only it leaves anything behind.


def up(args: argparse.Namespace) -> int:
    hardware = Hardware.parse(args.tpu)
    slice = APIS[args.api or ("queued" if hardware.generation.runtime else "group")](args.name, args.zone, args.project)
    request = Request(hardware, args.spot, args.gcloud_flags)
    job = Job.parse(args.config, args.overrides, args.workdir)
    ssh_flags = ["--tunnel-through-iap"] if args.tunnel_through_iap else []
    run = driver.Driver(slice, request, job, args.retries, args.poll, args.patience, args.max_wait, ssh_flags)
    run.create_commands(run.new_launch())  # Refuses hardware that this API does not offer.
    if request.replaces_startup_script:
        say("Warning: your metadata replaces the startup script that releases a slice on which nothing runs.")
    try:
        inputs = preflight.check(job, hardware.name)
        if args.dry_run:
            run.print_commands(inputs)
            return 0
        launch = run.rejoin()
        remember(slice, job.workdir)
        result = run.up(launch, inputs)
    except KeyboardInterrupt:
        say(f"\nInterrupted. {run.what_is_left()}")
        return 130
    except Exception:
        if run.has_slice:
            say(run.what_is_left())
        raise
    say(f"{result.outcome.capitalize()}: {result.reason}")
    say(f"The model is in {job.workdir}/model." if result.outcome == FINISHED else f"Logs: {run.own_command('logs')}")
    say(run.what_is_left())
    return 0 if result.outcome == FINISHED else 1


def status(args: argparse.Namespace, slice: Slice, state: State) -> None:
    cost = {ABSENT: "not billing", READY: "BILLING"}.get(state.phase, "billing for any machine that is up")
    foreign = ", not created by this launcher" if state.phase != ABSENT and not state.launch else ""
    print(f"slice:      {slice.name} in {slice.zone}: {state.detail} ({cost}{foreign})")
    launch = state.launch or (Launch.newest(args.workdir) if args.workdir else None)
    if not launch:
        print(f"run:        {f'never launched in {args.workdir}' if args.workdir else 'unknown without --workdir'}")
        return
    if result := launch.result():
        run = f"{result.outcome}: {result.reason}"
    elif state.launch is None:
        run = "lost: the slice was taken away or deleted; `up` resumes the run"
    elif beat := launch.heartbeat():
        doing = f"training, attempt {beat['attempt']}" if beat["attempt"] else "installing"
        run = f"{doing}; last heard from {max(0, time.time() - beat['time']):.0f} seconds ago"
    else:
        run = "not started yet"
    step = newest_step(launch.workdir)
    print(f"run:        {run}\nworkdir:    {launch.workdir}\ncheckpoint: {f'step {step}' if step else 'none'}")


def logs(args: argparse.Namespace, slice: Slice, state: State) -> None:
    workdir = state.launch.workdir if state.launch else args.workdir
    if not workdir:
        raise LaunchError(f"The launcher has no slice called {slice.name}. Give --workdir to read a past run's logs.")
    found = False
    for launch in (Launch(workdir, name) for name in sorted(gcloud.names(f"{workdir}/launch"))):
        if text := gcloud.read(launch.log_url(args.worker)):
            driver.show(f"== {launch.log_url(args.worker)}\n".encode() + text)
            found = True
    if not found:
        raise LaunchError(f"Worker {args.worker} has written no log to {workdir}.")


def down(args: argparse.Namespace, slice: Slice, state: State) -> None:
    try:
        driver.down(slice, state, args.poll, args.patience)
    except KeyboardInterrupt:
        raise LaunchError(f"Interrupted. {slice.name} may STILL BE BILLING; run `down` again.") from None
    say(f"{slice.name} {'is deleted' if state.launch else 'does not exist'} in {slice.zone}, and is not billing.")


def print_commands(args: argparse.Namespace, candidates: list[Slice]) -> None:
    launch = Launch(args.workdir or "WORKDIR", "LAUNCH")
    commands = [command for slice in candidates for command in (slice.resources[0].describe, slice.members_command)]
    if args.verb == "down":
        commands.append(gcloud.write_command(launch.url("result.json"), "--no-clobber"))
        commands += [command for slice in candidates for r in slice.resources for command in (r.describe, r.delete)]
    else:
        commands.append(gcloud.list_command(f"{launch.workdir}/launch/"))
    if args.verb == "logs":
        commands.append(gcloud.read_command(launch.log_url(args.worker)))
    if args.verb == "status":
        commands += [gcloud.read_command(launch.url(name)) for name in ("result.json", "heartbeat.json")]
        commands.append(gcloud.list_command(f"{launch.workdir}/checkpoints/"))
    print(*map(shlex.join, commands), sep="\n")


def main(argv: list[str]) -> int:
    args = parse(argv)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if args.verb == "up":
            return up(args)
        candidates = recall(args)
        if args.dry_run:
            print_commands(args, candidates)
        else:
            {"status": status, "logs": logs, "down": down}[args.verb](args, *find(candidates))
        return 0
    except BrokenPipeError:  # As in `logs | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LaunchError, OSError) as error:
        say(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
