"""The training loop, for pre-training and for every task."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NoReturn

import jax
from jax.sharding import Mesh

from bertjax.errors import Retry, UserError
from bertjax.model.config import Execution, ModelConfig
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.system import hardware, hosts
from bertjax.training.checkpoints import Checkpoints
from bertjax.training.interruptions import Interruptions, Request
from bertjax.training.metrics import MetricsLog
from bertjax.training.progress import Progress
from bertjax.training.step import Controls, Metrics, State, Step, all_params, new_state, state_shapes
from bertjax.training.workdir import Workdir

# The host reads a step's metrics only after it has queued this many more, so the devices never wait for it.
STEPS_AHEAD = 2
_PROFILE_AFTER = 5

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Work:
    step: Step
    batches: Iterable[Batch]  # On the devices, one for each remaining step of the phase. A thread reads ahead.
    evaluate: Callable[[Params], dict[str, dict[str, float]]]  # Metrics by split. It runs on every host.


@dataclasses.dataclass(frozen=True)
class Stage:
    stop: int  # The number of steps done when it ends.
    begin: Callable[[int], Work]  # Called with the number of steps done, if the phase has any left.
    cost: float = 1.0  # Of one step, relative to other phases; for the time left.


@dataclasses.dataclass(frozen=True)
class Job:
    model: ModelConfig
    mesh: Mesh
    shapes: Params
    initial_params: Callable[[], Params]  # NumPy, with the padded vocabulary. Not called on a resume.
    phases: Sequence[Stage]
    learning_rate: Callable[[int], float]  # Of the step with this index, from 0.
    frozen: tuple[str, ...] = ()
    evaluate_at_start: bool = False


def run(job: Job, workdir: Workdir, config: Any) -> Params:
    """Trains to the last phase's end, from the newest checkpoint if there is one. Returns parameters on the devices.

    `config` gives the seed and the keys that say how often things happen. A preempted run raises `Retry`.
    """
    checkpoints = Checkpoints(workdir.checkpoints, config.keep_checkpoints, config.keep_every)
    peak_flops = hardware.peak_flops(job.mesh, Execution.on(job.mesh.local_devices[0].platform, config.precision).dtype)
    with jax.set_mesh(job.mesh):
        restored = checkpoints.restore(state_shapes(job.shapes, job.mesh, job.frozen))
        step, state = restored or (0, new_state(job.initial_params(), job.mesh, job.frozen))
        if restored:
            log.info("Resuming from step %d.", step)
        with contextlib.closing(MetricsLog(workdir.path, step)) as metrics_log:
            loop = _Loop(job, workdir, config, checkpoints, metrics_log, peak_flops, step, state)
            del restored, state
            with loop.interruptions.watching():
                for number, phase in enumerate(job.phases, 1):
                    if loop.step < phase.stop:
                        loop.run_phase(number, phase)
                checkpoints.wait()
    return all_params(loop.state)


@dataclasses.dataclass
class _Queued:
    step: int
    metrics: Metrics
    input_wait: float
    ended: float = 0.0  # When it was first seen to be done, which on a CPU is often as soon as it is queued.


@dataclasses.dataclass
class _Loop:
    job: Job
    workdir: Workdir
    config: Any
    checkpoints: Checkpoints
    metrics_log: MetricsLog
    peak_flops: float
    step: int
    state: State

    def __post_init__(self) -> None:
        self.interruptions = Interruptions(self.job.mesh, self.config.checkpoint_minutes, self.config.hang_minutes)
        self._unread: collections.deque[_Queued] = collections.deque()

    def run_phase(self, number: int, phase: Stage) -> None:
        config, work = self.config, phase.begin(self.step)
        if self.step == 0 and self.job.evaluate_at_start:
            self._evaluate(work, number)
        progress = Progress(self.job.model, self.peak_flops, self.job.phases[-1].stop)
        begun = self.step
        with contextlib.ExitStack() as profile:
            for batch, waited in _read_ahead(work.batches, phase.stop - self.step):
                if config.profile_steps and self.step == begun + _PROFILE_AFTER:
                    jax.block_until_ready(self.state)
                    profile.enter_context(jax.profiler.trace(str(self.workdir.path / "profile")))
                rate, requests = self.job.learning_rate(self.step), self.interruptions.request_array()
                self.state, metrics = work.step(self.state, batch, Controls.of(self.step, rate, config.seed, requests))
                self.step += 1
                metrics.values.copy_to_host_async()
                self._unread.append(_Queued(self.step, metrics, waited))
                for queued in self._unread:
                    queued.ended = queued.ended or time.monotonic() * queued.metrics.values.is_ready()

                request = self._read(number, begun, progress, leave=STEPS_AHEAD)
                if hosts.count() == 1:  # There is nobody to agree with.
                    request = self.interruptions.request()
                evaluate = self.step == phase.stop or _due(self.step, config.eval_every)
                save = self.step == phase.stop or _due(self.step, config.checkpoint_every) or request
                if self.step == begun + _PROFILE_AFTER + config.profile_steps and config.profile_steps:
                    jax.block_until_ready(self.state)
                    profile.close()
                if evaluate or save or self.step == begun + 1:
                    request = max(request, self._read(number, begun, progress, leave=0))
                    paused = time.monotonic()
                    if evaluate:
                        self._evaluate(work, number)
                    if save or request:
                        self._save(stop=request == Request.SAVE_AND_STOP and self.step < self.job.phases[-1].stop)
                    progress.leave_out(time.monotonic() - paused)

    def _read(self, number: int, begun: int, progress: Progress, leave: int) -> Request:
        """Reads and logs all but the newest `leave` steps. Returns the most urgent request among them."""
        phases, request = self.job.phases, Request.NONE
        start, phase = phases[number - 2].stop if number > 1 else 0, phases[number - 1]
        while len(self._unread) > leave:
            queued = self._unread.popleft()
            metrics = queued.metrics.read() | {"learning_rate": self.job.learning_rate(queued.step - 1)}
            step, ended = queued.step, queued.ended or time.monotonic()
            if not math.isfinite(metrics["loss"] + metrics["grad_norm"]):
                self._diverged(f"The loss is {metrics['loss']} and its gradient {metrics['grad_norm']} at step {step}")
            request = max(request, Request(int(metrics["request"])))
            self.interruptions.moved()
            progress.add(metrics, queued.input_wait)
            logged = step in (start + 1, phase.stop) or _due(step, self.config.log_every)
            if logged or step == begun + 1:
                stops = [step, *(later.stop for later in phases[number - 1 :])]
                cost = sum(
                    (b - a) * later.cost for a, b, later in zip(stops, stops[1:], phases[number - 1 :], strict=False)
                )
                values = progress.line(step, metrics, ended, None if step == begun + 1 else cost / phase.cost)
                if logged:
                    self.metrics_log.write("train", step, number, values)
        return request

    def _evaluate(self, work: Work, number: int) -> None:
        for split, values in work.evaluate(all_params(self.state)).items():
            if not math.isfinite(values.get("loss", 0)):
                self._diverged(f"The {split} loss is {values['loss']} at step {self.step}")
            log.info("%s at step %d: %s", split, self.step, "  ".join(f"{k} {v:.4f}" for k, v in values.items()))
            self.metrics_log.write(split, self.step, number, values)
        self.interruptions.moved()

    def _save(self, stop: bool) -> None:
        self.metrics_log.flush()
        if not self.checkpoints.save(self.step, self.state):
            self._diverged(f"The weights are not finite after step {self.step}")
        self.interruptions.saved()
        if stop:
            self.checkpoints.wait()
            raise Retry(f"Stopped on a signal, with step {self.step} saved.", agreed=True)

    def _diverged(self, what: str) -> NoReturn:
        self.checkpoints.wait()
        kept = self.checkpoints.latest_step
        good = f"The last good checkpoint, of step {kept}, is kept" if kept else "No checkpoint had been saved"
        raise UserError(
            f"{what}, so training stopped on a non-finite value. {good}. Try a lower learning_rate in a new workdir; "
            "--config.init can name this one."
        )


def _due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _read_ahead(batches: Iterable[Batch], count: int) -> Iterator[tuple[Batch, float]]:
    """Yields `count` batches, each with the seconds spent waiting for it, while a thread fetches the next ones."""
    source = iter(batches)
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        coming = collections.deque(thread.submit(next, source) for _ in range(min(count, STEPS_AHEAD + 1)))
        for index in range(count):
            asked = time.monotonic()
            batch = coming.popleft().result()
            if index + len(coming) + 1 < count:
                coming.append(thread.submit(next, source))
            yield batch, time.monotonic() - asked
