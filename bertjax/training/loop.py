"""The training loop, for every objective and every task."""

import collections
import concurrent.futures
import contextlib
import dataclasses
import logging
import math
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import jax
from jax.sharding import Mesh

from bertjax.errors import Diverged, UserError
from bertjax.model.layers import Batch
from bertjax.model.parameters import Params
from bertjax.system import hardware, hosts
from bertjax.training import stability, state, trackers
from bertjax.training.checkpoints import Checkpoints
from bertjax.training.interruptions import HostRequest, Interruptions
from bertjax.training.metrics import MetricsLog, Progress
from bertjax.training.settings import RunSettings
from bertjax.training.stability import LossWatch, SkipWatch
from bertjax.training.state import State
from bertjax.training.step import Controls, Metrics, Step
from bertjax.training.step_cost import Pass
from bertjax.training.workdir import Workdir

# The host reads a step's metrics only after it has queued this many more, so the devices never wait for it.
STEPS_AHEAD = 2
_PROFILE_AFTER = 5  # Steps, so that the profile holds no compilation.
_PREPARE_BEFORE = 1000  # Steps before a stage begins. Any sooner, and each restart would pay for it again.

Evaluate = Callable[[Params], dict[str, dict[str, float]]]  # Gives metrics by split. It runs on every host.

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Work:
    """What the steps of one stage are made of."""

    step: Step
    batches: Iterable[Batch]  # On the devices, one for each remaining step. A thread reads ahead.
    evaluate: Evaluate
    # Called on every host after each evaluation, before that step is saved: (steps done, parameters, metrics by split).
    after_evaluation: Callable[[int, Params, dict[str, dict[str, float]]], None] | None = None


@dataclasses.dataclass(frozen=True)
class Stage:
    """Steps that share one compiled program and one source of batches: a phase, or all of a fine-tuning run."""

    stop: int  # The number of steps done when it ends.
    begin: Callable[[int], Work]  # Called with the number of steps done, if the stage has any left.
    cost: float = 1.0  # Of one step, relative to other stages; for the time left.
    prepare: Callable[[], None] | None = None  # Called on every host, once, towards the end of the stage before.


@dataclasses.dataclass(frozen=True)
class Job:
    passes: Sequence[Pass]  # What a step costs, for MFU.
    mesh: Mesh
    shapes: Params
    initial_params: Callable[[], Params]  # NumPy, with the padded vocabulary. Not called on a resume.
    stages: Sequence[Stage]
    learning_rate: Callable[[int], float]  # Of the step with this index, from 0.
    frozen: tuple[str, ...] = ()  # Top-level parts of the parameters that do not train.
    constants: Params = dataclasses.field(default_factory=dict)  # NumPy; see `State.constants`.
    evaluate_start: Evaluate | None = None  # For the weights before the first step.
    early_evaluation: int = 0  # A step to evaluate at, besides the usual ones.
    # From the number of steps done to the steps that are saved and kept, whatever the run's settings say.
    milestones: Callable[[int], Collection[int]] = lambda step: ()
    stops_blow_ups: bool = True  # False for a loss that has no natural scale, such as a regression's.
    key_to_go_back: str = "--config.init"  # What names a checkpoint for a new run, in the advice after a divergence.

    @property
    def last_step(self) -> int:
        return self.stages[-1].stop


def run(job: Job, workdir: Workdir, settings: RunSettings) -> Params:
    """Trains to the last stage's end, from the newest checkpoint if there is one. Returns parameters on the devices.

    A preempted run raises `Retry`.
    """
    with jax.set_mesh(job.mesh):
        loop = _Loop(job, workdir, settings)
        with (
            contextlib.closing(loop.metrics_log),
            trackers.reporting(settings.trackers, workdir, loop.metrics_log, loop.step),
            loop.interruptions.watching(),
            loop.checkpoints.settling(),
        ):
            for index, stage in enumerate(job.stages):
                if loop.step < stage.stop:
                    loop.run_stage(index)
    return loop.state.params


@dataclasses.dataclass
class _Queued:
    """A step that the devices have been given, and whose metrics the host has not yet read."""

    step: int
    metrics: Metrics
    input_wait: float
    update_ratios: dict[str, jax.Array]  # Only for a step that is logged.
    ended: float | None = None  # When it was first seen to be done, which on a CPU is often as soon as it is queued.


@dataclasses.dataclass(frozen=True)
class _Running:
    """The stage in progress."""

    index: int
    start: int  # Steps done before the stage.
    resumed_at: int  # Steps done before this process took it up.
    stop: int
    work: Work
    progress: Progress

    @property
    def number(self) -> int:
        return self.index + 1


class Fetched(NamedTuple):
    batch: Batch
    waited: float  # Seconds.
    failure: BaseException | None  # What fetching one of the next `notice` batches raised.


class _Loop:
    def __init__(self, job: Job, workdir: Workdir, settings: RunSettings):
        self.job = job
        self.workdir = workdir
        self.settings = settings
        platform = job.mesh.local_devices[0].platform
        dtype = settings.execution(platform, job.passes).dtype
        self.peak_flops = None if platform == "cpu" else hardware.peak_flops(job.mesh, dtype)
        self.checkpoints = Checkpoints(
            workdir.checkpoints, settings.keep_checkpoints, settings.keep_every, job.milestones
        )
        self.step, self.state = self._restore_or_initialize()
        self.metrics_log = MetricsLog(workdir.path, self.step)
        self.interruptions = Interruptions(job.mesh, settings.checkpoint_minutes, settings.hang_minutes)
        self.watch = LossWatch(job.stops_blow_ups)
        for step, loss in hosts.first(self.metrics_log.earlier_losses):
            self.watch.add(step, loss)
        self.skips = SkipWatch(settings.max_skipped_steps, dtype)
        self._queue: collections.deque[_Queued] = collections.deque()
        self._input_failure: BaseException | None = None

    def _restore_or_initialize(self) -> tuple[int, State]:
        job = self.job
        restored = self.checkpoints.restore(state.shapes(job.shapes, job.mesh, job.frozen))
        if restored is None and hosts.first(self.workdir.model.exists):  # Training again would overwrite what is left.
            raise UserError(
                f"The run in {self.workdir.path} has finished, but some of what it wrote is gone, and so are the "
                "checkpoints that could give it again. Put the files back, or train again in another --workdir."
            )
        if restored is None:
            return 0, state.initial(job.initial_params(), job.mesh, job.frozen, job.constants)
        step, found = restored
        log.info("Resuming from step %d.", step)
        return step, found._replace(constants=state.put(job.constants, job.mesh))

    def run_stage(self, index: int) -> None:
        stage = self.job.stages[index]
        work = stage.begin(self.step)
        if self.step == 0 and self.job.evaluate_start:
            self._evaluate(dataclasses.replace(work, evaluate=self.job.evaluate_start), index + 1)
        running = _Running(
            index=index,
            start=self.job.stages[index - 1].stop if index else 0,
            resumed_at=self.step,
            stop=stage.stop,
            work=work,
            progress=Progress(self.job.passes, self.peak_flops, self.job.last_step),
        )
        with contextlib.ExitStack() as profile:
            # A request to stop takes `STEPS_AHEAD` more steps to reach all hosts, and those steps need batches.
            for fetched in read_ahead(work.batches, stage.stop - self.step, notice=STEPS_AHEAD + 1):
                if fetched.failure:
                    self._input_failure = fetched.failure
                    self.interruptions.ask_to_stop()
                self._switch_profiler(profile, self.step - running.resumed_at)
                self._queue_step(running, fetched)
                self._evaluate_and_save_if_due(running)
                self._prepare_next_stage_if_due(running)

    def _prepare_next_stage_if_due(self, running: _Running) -> None:
        if self.step != max(running.stop - _PREPARE_BEFORE, running.resumed_at + 1):
            return
        following = next((stage for stage in self.job.stages if stage.stop > running.stop), None)
        if following and following.prepare:
            jax.block_until_ready(self.state)  # It may time candidates on the devices.
            paused = time.monotonic()
            following.prepare()
            running.progress.leave_out(time.monotonic() - paused)
            self.interruptions.moved()

    def _queue_step(self, running: _Running, fetched: Fetched) -> None:
        self.workdir.held.check()
        rate = self.job.learning_rate(self.step)
        controls = Controls.of(self.step, rate, self.settings.seed, self.interruptions.request_array())
        before = stability.sample_weights(self.state.trained) if self._is_recorded(running, self.step + 1) else None
        self.state, metrics = running.work.step(self.state, fetched.batch, controls)
        self.step += 1
        metrics.values.copy_to_host_async()
        update_ratios = stability.update_ratios(before, self.state.trained) if before else {}
        self._queue.append(_Queued(self.step, metrics, fetched.waited, update_ratios))
        for queued in self._queue:
            if queued.ended is None and queued.metrics.values.is_ready():
                queued.ended = time.monotonic()

    def _evaluate_and_save_if_due(self, running: _Running) -> None:
        request = self._read_metrics(running, leave=STEPS_AHEAD)
        if hosts.count() == 1:  # There is nobody to agree with.
            request = self.interruptions.request()
        stage_is_over = self.step == running.stop
        is_early = self.step == self.job.early_evaluation
        evaluation_is_due = stage_is_over or is_early or _is_multiple(self.step, self.settings.eval_every)
        save_is_due = stage_is_over or _is_multiple(self.step, self.settings.checkpoint_every)
        is_first_step = self.step == running.resumed_at + 1
        if not (evaluation_is_due or save_is_due or request or is_first_step or self._is_at_milestone()):
            return

        request = max(request, self._read_metrics(running, leave=0))
        paused = time.monotonic()
        results = self._evaluate(running.work, running.number) if evaluation_is_due else {}
        if self.step == self.job.last_step:
            self._check_last_weights(has_held_out_loss=any("loss" in values for values in results.values()))
        if save_is_due or request or self._is_at_milestone():  # An evaluation may have made it one.
            self._save(stop=request == HostRequest.SAVE_AND_STOP)
        running.progress.leave_out(time.monotonic() - paused)

    def _is_at_milestone(self) -> bool:
        return self.step in self.job.milestones(self.step)

    def _read_metrics(self, running: _Running, leave: int) -> HostRequest:
        """Reads and logs all but the newest `leave` steps. Returns the most urgent request among them."""
        request = HostRequest.NONE
        while len(self._queue) > leave:
            queued = self._queue.popleft()
            metrics = queued.metrics.read() | {"learning_rate": self.job.learning_rate(queued.step - 1)}
            metrics |= {name: float(ratio) for name, ratio in queued.update_ratios.items()}
            self._check_step(queued.step, metrics)
            request = max(request, HostRequest(int(metrics["request"])))
            self.interruptions.moved()
            self._log(running, queued, metrics)
        return request

    def _log(self, running: _Running, queued: _Queued, metrics: dict[str, float]) -> None:
        step = queued.step
        running.progress.add(metrics, queued.input_wait, queued.ended or time.monotonic())
        is_recorded = self._is_recorded(running, step)
        is_first = step == running.resumed_at + 1
        if is_recorded or is_first:
            steps_left = None if is_first else self._steps_left(running.index, step)
            values = running.progress.line(step, metrics, steps_left)
            if is_recorded:
                self._write_line("train", step, running.number, values)

    def _is_recorded(self, running: _Running, step: int) -> bool:
        return step in (running.start + 1, running.stop) or _is_multiple(step, self.settings.log_every)

    def _write_line(self, split: str, step: int, stage_number: int, values: dict[str, float]) -> None:
        self.metrics_log.write(split, step, stage_number, values)
        if self.metrics_log.listener_failure:
            self.interruptions.ask_to_stop()

    def _steps_left(self, index: int, done: int) -> float:
        """Returns the work that is left, in steps that cost as much as those of the stage at `index`."""
        cost = 0.0
        for stage in self.job.stages[index:]:
            cost += (stage.stop - done) * stage.cost
            done = stage.stop
        return cost / self.job.stages[index].cost

    def _switch_profiler(self, profile: contextlib.ExitStack, steps_done: int) -> None:
        if not self.settings.profile_steps:
            return
        if steps_done == _PROFILE_AFTER:
            jax.block_until_ready(self.state)
            profile.enter_context(jax.profiler.trace(str(self.workdir.path / "profile")))
        elif steps_done == _PROFILE_AFTER + self.settings.profile_steps:
            jax.block_until_ready(self.state)
            profile.close()

    def _evaluate(self, work: Work, stage_number: int) -> dict[str, dict[str, float]]:
        results = work.evaluate(self.state.params | self.state.constants)
        for split, values in results.items():
            if not math.isfinite(values.get("loss", 0)):
                what = f"The {split} loss is non-finite ({values['loss']}) at step {self.step}"
                self._diverged(what + self.skips.as_an_aside())
            listed = "  ".join(f"{name} {value:.4f}" for name, value in values.items())
            log.info("%s at step %d: %s", split, self.step, listed)
            self._write_line(split, self.step, stage_number, values)
        if work.after_evaluation:
            work.after_evaluation(self.step, self.state.params, results)
        self.interruptions.moved()
        return results

    def _save(self, stop: bool) -> None:
        self.workdir.held.check()
        self.metrics_log.flush()
        if not self.checkpoints.save(self.step, self.state):
            self._diverged(f"The weights are non-finite after step {self.step}{self.skips.as_an_aside()}")
        self.interruptions.saved()
        if not (stop or self.step == self.job.last_step):
            return
        if self.watch.last_sound_step == self.step:  # No later step will vouch for these weights.
            self.checkpoints.trusted_step = self.step
        elif self.watch.is_high:
            log.warning("The loss has been far above its first value since step %d.", self.watch.last_sound_step + 1)
        self.checkpoints.finish(self.step, self.state)
        hosts.each(self._raise_input_failure)
        has_asked_to_stop = hosts.each(lambda: self.interruptions.request() == HostRequest.SAVE_AND_STOP)
        if failure := self.metrics_log.listener_failure:
            log.warning("on_metrics raised %s, so step %d was saved.", type(failure).__name__, self.step)
            raise failure
        # A signal during the last steps counts too, or a sweep would go on to its next trial.
        if any(has_asked_to_stop):
            raise self.interruptions.stop(f"Stopped on a signal, with step {self.step} saved.")

    def _raise_input_failure(self) -> None:
        if self._input_failure:
            log.warning("The input has failed, so step %d was saved.", self.step)
            raise self._input_failure

    def _check_step(self, step: int, metrics: dict[str, float]) -> None:
        self.skips.add(step, metrics)
        if not self.skips.in_a_row:
            self.watch.add(step, metrics["loss"])
        self.checkpoints.trusted_step = self.watch.trusted_step
        if problem := self.skips.problem(step):
            self._diverged(problem, self.skips.advice(can_wait=True))
        if self.watch.has_blown_up:
            self._diverged(f"The run has blown up: the loss is {metrics['loss']:,.1f} at step {step}")

    def _check_last_weights(self, has_held_out_loss: bool) -> None:
        if problem := self.skips.problem_at_the_end(self.step, has_held_out_loss):
            self._diverged(problem, self.skips.advice(can_wait=False))
        if self.watch.is_unfit_to_end:
            since = self.watch.last_sound_step + 1
            self._diverged(f"The run has blown up: its loss was far above its first value from step {since} to the end")

    def _diverged(self, what: str, in_this_workdir: str = "") -> NoReturn:
        """Returns the error for a run that has diverged. `in_this_workdir` advises how to go on without a new run."""
        self.checkpoints.trusted_step = self.watch.trusted_step
        kept = self.checkpoints.set_aside_untrusted()
        if kept is None:
            advice = "No checkpoint is from before that. Try a lower learning_rate in a new workdir."
        else:
            advice = (
                f"The last good checkpoint, of step {kept}, is kept. Try a lower learning_rate in a new workdir; "
                f"{self.job.key_to_go_back}={self.workdir.path}@{kept} starts it from there."
            )
        raise Diverged(what, f"{advice} {in_this_workdir}".rstrip())


def read_ahead(batches: Iterable[Batch], count: int, notice: int) -> Iterator[Fetched]:
    """Yields `count` batches. A failure comes with the `notice` batches before it, or is raised if there are fewer."""
    source = iter(batches)
    failure = None
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        coming = collections.deque(thread.submit(next, source) for _ in range(min(count, 2 * notice)))
        for index in range(count):
            asked = time.monotonic()
            if index == 0:
                for future in list(coming)[:notice]:
                    future.result()
            if failure is None and len(coming) > notice:
                failure = coming[notice].exception()
            batch = coming.popleft().result()
            if index + len(coming) + 1 < count:
                coming.append(thread.submit(next, source))
            yield Fetched(batch, time.monotonic() - asked, failure)


def _is_multiple(step: int, every: int) -> bool:
    return every > 0 and step % every == 0
