"""Trains on a Cloud TPU slice, from its creation to its deletion. Needs Python 3.10 and gcloud; see docs/cloud-tpu.md.

python launch/tpu.py up large --tpu v4-128 --zone us-central2-b --project my-project --spot \\
    --config configs/large.py --workdir gs://my-bucket/large
"""

import argparse
import os
import signal
import sys
import time

import driver
import dry_run
import flags
import gcloud
import hardware
import hub_token
import memo
import preflight
from gcloud import GcloudError, LaunchError, say
from job import Job
from records import CHECK, FINISHED, INSTALLATION, TRAINER, Launch, newest_step
from slices import ABSENT, APIS, READY, Request, Slice, State

INTERRUPTED = 130
ACTIVITIES = {INSTALLATION: "installing", CHECK: "checking the slice", TRAINER: "training"}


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


def new_driver(args: argparse.Namespace) -> driver.Driver:
    tpu = hardware.parse(args.tpu)
    api = args.api or ("queued" if tpu.family.runtime else "group")
    run = driver.Driver(
        slice=APIS[api](args.name, args.zone, args.project),
        request=Request(tpu, args.spot, args.max_wait, args.gcloud_flags),
        job=Job.parse(args.config, args.overrides, args.workdir, dict(args.env)),
        retries=args.retries,
        poll=args.poll,
        patience=args.patience,
        ssh_flags=["--tunnel-through-iap"] if args.tunnel_through_iap else [],
        skip_check=args.skip_check,
    )
    run.slice.create_commands(run.request, run.new_launch(), dry_run.STARTUP_SCRIPT)  # Refuses what the API lacks.
    if run.request.replaces_startup_script:
        say("Warning: your startup-script replaces the one that releases a slice on which nothing runs.")
    return run


def up(args: argparse.Namespace) -> int:
    run = new_driver(args)
    try:
        inputs = preflight.check(run.job, run.request.tpu.name)
        run.token = hub_token.find(inputs.on_hub)
        if args.dry_run:
            dry_run.print_up(run, inputs.in_buckets)
            return 0
        launch = run.rejoin()
        memo.remember(run.slice, run.job.workdir)
        result = run.up(launch, inputs.in_buckets)
    except KeyboardInterrupt:
        say(f"\nInterrupted. {run.what_is_left()}")
        return INTERRUPTED
    except Exception as error:
        if run.has_slice or isinstance(error, GcloudError):
            say(run.what_is_left())
        raise
    say(f"{result.outcome.capitalize()}: {result.reason}")
    if result.outcome == FINISHED:
        say(f"The model is in {run.job.workdir}/model.")
    else:
        say(f"Logs: {run.slice.own_command('logs')}")
    if result.reason.startswith(f"the {CHECK} "):
        say("The check's lines above say what to do. To train in spite of them, add --skip-check.")
    say(run.what_is_left())
    return 0 if result.outcome == FINISHED else 1


def status(args: argparse.Namespace, slice: Slice, state: State) -> None:
    cost = {ABSENT: "not billing", READY: "BILLING"}.get(state.phase, "billing for any machine that is up")
    if state.phase != ABSENT and not state.launch:
        cost += ", not created by this launcher"
    print(f"slice:      {slice.name} in {slice.zone}: {state.detail} ({cost})")
    if state.launch:
        print(f"            {slice.how_to_stop_paying}")
    if not state.launch and not args.workdir:
        print("run:        unknown without --workdir")
        return
    launch = state.launch or Launch.newest(args.workdir)
    if not launch:
        print(f"run:        never launched in {args.workdir}")
        return
    print(f"run:        {progress(launch, has_slice=state.launch is not None)}")
    print(f"workdir:    {launch.workdir}")
    step = newest_step(launch.workdir)
    print(f"checkpoint: step {step}" if step else "checkpoint: none")


def progress(launch: Launch, has_slice: bool) -> str:
    if result := launch.result():
        return f"{result.outcome}: {result.reason}"
    if not has_slice:
        return "lost: the slice was taken away or deleted; `up` resumes the run"
    beat = launch.heartbeat()
    if not beat:
        return "not started yet"
    activity = ACTIVITIES[beat.stage]
    if beat.stage != INSTALLATION:
        activity += f", attempt {beat.attempt}"
    silence = max(0, time.time() - beat.time)
    return f"{activity}; last heard from {silence:.0f} seconds ago"


def logs(args: argparse.Namespace, slice: Slice, state: State) -> None:
    workdir = state.launch.workdir if state.launch else args.workdir
    if not workdir:
        raise LaunchError(f"The launcher has no slice called {slice.name}. Give --workdir to read a past run's logs.")
    found = False
    for launch in (Launch(workdir, name) for name in sorted(gcloud.names(f"{workdir}/launch"))):
        if text := gcloud.read(launch.log_url(args.worker)):
            gcloud.show(f"== {launch.log_url(args.worker)}\n".encode() + text)
            found = True
    if not found:
        raise LaunchError(f"Worker {args.worker} has written no log to {workdir}.")


def down(args: argparse.Namespace, candidates: list[Slice]) -> None:
    try:
        slice, state = find(candidates)
        candidates = [slice]
        is_foreign = state.phase != ABSENT and not state.launch
        if not is_foreign:
            driver.down(slice, state, args.poll, args.patience)
    except (LaunchError, KeyboardInterrupt) as error:
        problem = str(error) or "Interrupted."
        ways = "".join(f"\n  {candidate.how_to_stop_paying}" for candidate in candidates)
        raise LaunchError(f"{problem}\n{args.name} may STILL BE BILLING.{ways}") from None
    if is_foreign:
        raise LaunchError(f"This launcher did not create {slice.name}, and so does not delete it.")
    fate = "is deleted" if state.launch else "does not exist"
    say(f"{slice.name} {fate} in {slice.zone}, and is not billing.")


def main(argv: list[str]) -> int:
    args = flags.parse(argv, __doc__)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        if args.verb == "up":
            return up(args)
        candidates = memo.recall(args)
        if args.dry_run:
            dry_run.print_other(args.verb, candidates, args.workdir, getattr(args, "worker", 0))
        elif args.verb == "status":
            status(args, *find(candidates))
        elif args.verb == "logs":
            logs(args, *find(candidates))
        else:
            down(args, candidates)
        return 0
    except BrokenPipeError:  # As in `logs | head`. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except (LaunchError, OSError) as error:
        say(f"Error: {error}")
        return 1
    except KeyboardInterrupt:
        return INTERRUPTED


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
