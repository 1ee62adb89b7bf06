"""`up`: creates a slice, starts its workers, follows them, and replaces the slice until the run ends."""

import re
import shlex
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass

import gcloud
import preflight
import worker
from gcloud import GcloudError, LaunchError, say
from job import CHECKOUT, Job
from records import FAILED, FINISHED, LOST, STOPPED, Launch, Result, newest_step
from slices import ABSENT, BROKEN, READY, Request, Slice, State

NO_CAPACITY = re.compile("no more capacity|insufficient capacity|RESOURCE_POOL_EXHAUSTED|STOCKOUT", re.IGNORECASE)
START_TRIES = 6
PARALLEL_SSH = 8


def show(text: bytes) -> None:
    sys.stdout.buffer.write(text)
    sys.stdout.buffer.flush()


def start_script(launch: Launch, index: int | str, hosts: int | str) -> str:
    """Returns the shell command that starts a worker. It is safe to repeat, even while an earlier copy still runs."""
    folder = launch.folder_on_worker
    fetch = shlex.join(["gcloud", "storage", "cp", launch.url("code.tar.gz"), "code.tar.gz"])
    unpack = f"test -e unpacked || {{ {fetch} && tar -xzf code.tar.gz && touch unpacked; }}"
    return (
        f"mkdir -p {folder} && cd {folder} && (flock 9 && {unpack}) 9>unpack.lock"
        f' && python3 "$PWD/launch/worker.py" {launch.id} {index} {hosts}'
    )


@dataclass
class Driver:
    slice: Slice
    request: Request
    job: Job
    retries: int
    poll: float
    patience: float
    max_wait: float
    ssh_flags: list[str]

    # What an interruption would leave behind.
    has_slice: bool = False
    is_training: bool = False

    def new_launch(self) -> Launch:
        return Launch.new(self.job.workdir, self.job.fingerprint(self.request.hardware.name, self.request.spot))

    def create_commands(self, launch: Launch) -> list[list[str]]:
        return self.slice.create_commands(self.request, launch, idle_seconds=3 * self.patience)

    def up(self, launch: Launch | None, inputs: dict[str, str]) -> Result:
        """Sees the run through, starting from the launch that `rejoin` found, if any."""
        if not launch:
            if result := self.finished_earlier():
                return result
            preflight.check_inputs_exist(inputs)
        # Packed once, so that later edits to the checkout cannot change the run at its next preemption.
        billed = self.slice.resources[0]
        settings = {"retries": self.retries, "poll": self.poll, "patience": self.patience}
        bundle = self.job.bundle({**settings, "describe": billed.describe, "delete": billed.delete})
        if launch:
            bundle = gcloud.read(launch.url("code.tar.gz")) or bundle
        best_step, stalls = None, 0
        while True:
            result = None
            if not launch:
                launch = self.new_launch()
                self.upload(launch, bundle)
            if best_step is None:
                best_step = newest_step(self.job.workdir)
            if not self.has_slice:
                result = self.create(launch)
            result = result or self.follow(launch)
            self.finish(launch, result)
            if result.outcome != LOST:
                return result
            step = newest_step(self.job.workdir)
            best_step, stalls = max(best_step, step), 0 if step > best_step else stalls + 1
            if stalls > self.retries:
                return Result(FAILED, f"{stalls} slices in a row were lost with no new checkpoint; {result.reason}")
            say(f"Lost the slice: {result.reason}. Asking for another, to resume from step {step}.")
            time.sleep(self.poll * stalls)
            launch = None

    def rejoin(self) -> Launch | None:
        """Returns the launch that an earlier `up` left running, or else clears away what it left."""
        state, name = self.slice.state(), self.slice.name
        if state.phase != ABSENT and not state.launch:
            raise LaunchError(
                f"{name} exists in {self.slice.zone} and this launcher did not create it. Rename the run."
            )
        if state.launch and state.phase != BROKEN and not state.launch.result():
            if state.launch.fingerprint != self.new_launch().fingerprint:
                raise LaunchError(
                    f"{name} is in use by a run with another config, workdir or slice type, in {state.launch.workdir}. "
                    f"Choose another name, or end that run with `{self.own_command('down')}`."
                )
            say(f"Rejoining {name}, which keeps the code that it was started with.")
            self.has_slice = True
            return state.launch
        self.has_slice = state.phase != ABSENT
        self.slice.delete(None, self.poll, self.patience)
        self.has_slice = False
        return None

    def finished_earlier(self) -> Result | None:
        """Saves renting a slice only to have the trainer say that there is nothing to do."""
        with suppress(GcloudError):  # The upload that follows explains a bad bucket.
            last = Launch.newest(self.job.workdir)
            result = last.result() if last and last.fingerprint == self.new_launch().fingerprint else None
            if result and result.outcome == FINISHED and gcloud.names(f"{self.job.workdir}/model"):
                return Result(FINISHED, "this run had already finished, so no slice was created")
        return None

    def upload(self, launch: Launch, bundle: bytes) -> None:
        try:
            gcloud.write(launch.url("code.tar.gz"), bundle)
        except GcloudError as error:
            raise LaunchError(f"Cannot write to {launch.workdir}, so no slice was created: {error}") from None

    def create(self, launch: Launch) -> Result | None:
        say(f"Creating {self.slice.name} ({self.request.hardware.name}) in {self.slice.zone}.")
        self.has_slice = True
        try:
            for command in self.create_commands(launch):
                gcloud.run(command)
        except GcloudError as error:
            return Result(LOST if NO_CAPACITY.search(str(error)) else FAILED, f"the slice was not created: {error}")
        return None

    def follow(self, launch: Launch) -> Result:
        """Starts the workers once the slice is ready, and prints worker 0's log until the launch ends."""
        began = heard = time.monotonic()
        last_beat, last_news, shown, failed_starts = None, "", 0, 0
        while True:
            try:
                # The state comes first: workers write their result and then delete the slice, so a slice that is
                # gone with no result was taken away.
                state, result = self.slice.state(), launch.result()
                beat = launch.heartbeat() if self.is_training or result else {}
                if beat.get("log_bytes", 0) > shown:
                    show(text := gcloud.read(launch.log_url(0), shown))
                    shown += len(text)
                if result:
                    return result
                if state.phase == ABSENT or state.launch != launch:
                    return Result(LOST, "it was deleted")
                if state.phase == BROKEN:
                    return Result(LOST, f"it is {state.detail}")
                if (news := f"{self.slice.name}: {state.detail}") != last_news:
                    say(last_news := news)
                if beat != last_beat or not self.is_training:
                    last_beat, heard = beat, time.monotonic()
                if self.is_training:
                    if time.monotonic() - heard > 2 * self.patience:
                        return Result(LOST, "worker 0 stopped answering")
                elif state.phase != READY:
                    if time.monotonic() - began > self.max_wait:
                        return Result(FAILED, f"no capacity within --max-wait; the slice was {state.detail}")
                elif not (problem := self.start(launch, state)):
                    self.is_training = True
                    say(f"All {len(state.workers)} workers are started. The run no longer needs this machine to end.")
                elif (failed_starts := failed_starts + 1) == START_TRIES:
                    return Result(FAILED, problem)
                elif failed_starts == 1:
                    say(f"Trying again, since {problem}")
            except GcloudError as error:
                # An outage on this side says nothing about the run, and must never cost it its slice.
                heard = time.monotonic()
                if (news := f"Cannot reach Google Cloud, and will keep trying: {error}") != last_news:
                    say(last_news := news)
            time.sleep(self.poll)

    def start(self, launch: Launch, state: State) -> str | None:
        """Starts the workers that have not been started. Returns what went wrong, if anything."""

        def start_one(index: int) -> str | None:
            script = start_script(launch, index, len(state.workers))
            command = self.slice.ssh_command(state.workers[index], script) + self.ssh_flags
            try:
                output = gcloud.run(command, with_stderr=True).decode(errors="replace").strip()
            except GcloudError as error:
                output = str(error)
            # For TPUs gcloud runs ssh in threads, and can exit with 0 although it reached no one.
            return None if worker.STARTED in output else f"worker {index} could not be started: {output}"

        pending = sorted(set(range(len(state.workers))) - launch.started())
        # The first connection makes and registers the ssh key, which several at once would race to do.
        if pending and (problem := start_one(pending[0])):
            return problem
        pool = ThreadPoolExecutor(PARALLEL_SSH)
        try:
            return next(iter([problem for problem in pool.map(start_one, pending[1:]) if problem]), None)
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def finish(self, launch: Launch, result: Result) -> None:
        with suppress(GcloudError):  # Whatever happens here, the slice has to go.
            launch.write_result(result)
            if result.worker:
                say(f"The end of worker {result.worker}'s log:")
                show(b"".join(gcloud.read(launch.log_url(result.worker)).splitlines(keepends=True)[-40:]))
        self.is_training = False
        self.slice.delete(launch, self.poll, self.patience)
        self.has_slice = False

    def own_command(self, verb: str) -> str:
        words = ["python", sys.argv[0], verb, self.slice.name, *self.slice.location, f"--api={self.slice.api}"]
        return shlex.join(words)

    def what_is_left(self) -> str:
        slice = f"{self.slice.name} ({self.request.hardware.name}) in {self.slice.zone}"
        if not self.has_slice:
            return "Nothing that this command created is running or billing."
        if self.is_training:
            news = (
                f"{slice} is STILL RUNNING AND BILLING. Training goes on, and the slice releases itself when the run "
                "ends, but nothing replaces it after a preemption."
            )
        else:
            news = f"{slice} may STILL EXIST, with no training on it. It is BILLING, or will be once it gets capacity."
        return f"{news}\n  To carry on, repeat this command.\n  To stop paying: {self.own_command('down')}"

    def print_commands(self, inputs: dict[str, str]) -> None:
        """Prints what `up` runs when nothing goes wrong."""
        launch, workdir, resources = self.new_launch(), self.job.workdir, self.slice.resources
        plan = [["python", *preflight.plan_arguments(self.job, self.request.hardware.name)]]
        lookups = [resource.describe for resource in resources]
        listings = [f"{workdir}/launch/", *inputs, f"{workdir}/checkpoints/"]
        ssh = self.slice.ssh_command("WORKER", start_script(launch, "INDEX", "HOSTS")) + self.ssh_flags
        followed = (launch.url("result.json"), launch.url("heartbeat.json"), launch.log_url(0))
        steps = {
            "Check the run": ([] if self.job.is_finetuning else plan) + lookups + [*map(gcloud.list_command, listings)],
            "Upload the checkout": [gcloud.write_command(launch.url("code.tar.gz"))],
            "Create the slice": self.create_commands(launch),
            "Wait until it is ready": [lookups[0], self.slice.members_command],
            "Start each worker": [gcloud.list_command(launch.url("started/")), ssh],
            "On each worker, detached": [worker.INSTALL, self.job.command],
            "Follow": [*map(gcloud.read_command, followed)],
            "Record the result": [gcloud.write_command(launch.url("result.json"), "--no-clobber")],
            "Delete what was created. After a preemption, go back to the upload": [r.delete for r in resources],
        }
        for title, commands in steps.items():
            print(f"# {title}", *map(shlex.join, commands), "", sep="\n")
        script = (CHECKOUT / worker.INSTALL[1]).read_text().splitlines()
        print(f"# {worker.INSTALL[1]} is:", *(f"#   {line}".rstrip() for line in script), sep="\n")


def down(slice: Slice, state: State, poll: float, patience: float) -> None:
    if state.phase != ABSENT and not state.launch:
        raise LaunchError(f"This launcher did not create {slice.name}, and so does not delete it.")
    if state.launch:
        try:
            # An `up` that is following would otherwise take the deletion for a preemption.
            state.launch.write_result(Result(STOPPED, "`down` deleted the slice"))
        except GcloudError as error:
            say(f"Warning: interrupt any `up` that follows this run, since it could not be told to stop: {error}")
    slice.delete(None, poll, patience)
