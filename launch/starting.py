"""Starts worker.py on each host of a slice, over ssh."""

import shlex
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import gcloud
import worker
from gcloud import GcloudError, LoginExpired, say
from records import Launch
from slices import Slice

START_TRIES = 6
TOKEN_TRIES = 3
PARALLEL_SSH = 8
NO_GCLOUD = "the host has no gcloud yet"


def start_script(launch: Launch, position: int | str, hosts: int | str, with_token: bool) -> str:
    """Returns the shell command that starts a worker. It is safe to repeat, even while an earlier copy still runs."""
    folder = launch.folder_on_worker
    fetch = shlex.join(["gcloud", "storage", "cp", launch.url("code.tar.gz"), "code.tar.gz"])
    unpack = f"test -e unpacked || {{ {fetch} && tar -xzf code.tar.gz && touch unpacked; }}"
    run = f'python3 "$PWD/launch/worker.py" {launch.id} {position} {hosts}'
    steps = [
        f"{{ command -v gcloud >/dev/null || {{ echo {NO_GCLOUD} >&2; false; }}; }}",
        f"mkdir -p {folder}",
        f"cd {folder}",
        f"(flock 9 && {unpack}) 9>unpack.lock </dev/null",
        f"{run} --token" if with_token else run,
    ]
    return " && ".join(steps)


@dataclass
class Starter:
    """Keeps count of the tries at starting one launch's workers."""

    slice: Slice
    launch: Launch
    ssh_flags: list[str]
    token: str | None
    patience: float

    first_try: float | None = None
    failures: int = 0
    lost_tokens: int = 0

    @property
    def has_given_up(self) -> bool:
        return self.failures >= START_TRIES

    def start(self, hosts: tuple[str, ...]) -> str | None:
        """Starts the workers that have not been started. Returns what went wrong, if anything."""
        if self.first_try is None:
            self.first_try = time.monotonic()
        problem = self._start_pending(hosts)
        if not problem:
            return None
        if NO_GCLOUD in problem and time.monotonic() - self.first_try < self.patience:
            return problem  # The image's gcloud is a snap, which is mounted some time after ssh works.
        if worker.NO_TOKEN in problem and self.token:
            self.lost_tokens += 1
            if self.lost_tokens == TOKEN_TRIES:
                say("Warning: ssh does not pass its input on, so some workers start without your Hugging Face token.")
                self.token = None
            return problem
        self.failures += 1
        return problem

    def _start_pending(self, hosts: tuple[str, ...]) -> str | None:
        pending = sorted(set(range(len(hosts))) - self.launch.started())
        if not pending:
            return None
        # The first connection makes and registers the ssh key, which several at once would race to do.
        if problem := self._start_one(hosts, pending[0]):
            return problem
        pool = ThreadPoolExecutor(PARALLEL_SSH)
        try:
            problems = list(pool.map(lambda position: self._start_one(hosts, position), pending[1:]))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return next(filter(None, problems), None)

    def _start_one(self, hosts: tuple[str, ...], position: int) -> str | None:
        script = start_script(self.launch, position, len(hosts), with_token=bool(self.token))
        command = self.slice.ssh_command(hosts[position], script) + self.ssh_flags
        stdin = f"{self.token}\n".encode() if self.token else b""
        try:
            output = gcloud.run(command, stdin, with_stderr=True).decode(errors="replace").strip()
        except LoginExpired as error:
            # The words may be those of the host's own gcloud. If they are ours, this raises them again.
            self.launch.started()
            output = str(error)
        except GcloudError as error:
            output = str(error)
        # For TPUs gcloud runs ssh in threads, and can exit with 0 although it reached no one.
        if worker.STARTED in output:
            return None
        return f"host {hosts[position]} could not be started: {output}"
