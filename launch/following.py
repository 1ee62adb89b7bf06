"""Follows one launch from the request for its slice to its result."""

import time

import gcloud
import preflight
from gcloud import GcloudError, LoginExpired, News, say
from records import FAILED, LOST, Heartbeat, Launch, Result
from slices import ABSENT, BROKEN, READY, Slice, State
from starting import Starter


class Follower:
    def __init__(self, slice: Slice, launch: Launch, starter: Starter, max_wait: float, poll: float, patience: float):
        self.slice, self.launch, self.starter = slice, launch, starter
        self.max_wait, self.poll, self.patience = max_wait, poll, patience
        self.workers_started = False
        self.last_beat: Heartbeat | None = None
        self.began = self.last_heard = time.monotonic()
        self.shown_bytes = 0
        self.slice_news, self.start_news, self.release_news = News(), News(), News()

    @property
    def releases_itself(self) -> bool:
        return self.last_beat is not None and self.last_beat.can_release

    def follow(self) -> Result:
        """Starts the workers once the slice is ready, and prints worker 0's log until the launch ends."""
        while True:
            try:
                if result := self.look():
                    return result
            except LoginExpired as error:
                self.wait_out(f"{error} Do so in another terminal, and this command will carry on.")
            except GcloudError as error:
                self.wait_out(f"Cannot reach Google Cloud, and will keep trying: {error}")
            time.sleep(self.poll)

    def wait_out(self, trouble: str) -> None:
        """Trouble on this side says nothing about the run, and must never cost it its slice."""
        self.last_heard = time.monotonic()
        billing = f"Meanwhile {self.slice.name} is BILLING, or will be once it gets capacity."
        self.slice_news.say(f"{trouble}\n  {billing}\n  {self.slice.how_to_stop_paying}")

    def look(self) -> Result | None:
        # The state comes first: workers write their result and then delete the slice, so a slice that is gone with no
        # result was taken away.
        state = self.slice.state()
        result = self.launch.result()
        if self.workers_started or result:
            self.listen(has_ended=result is not None)
        if result:
            return result
        if state.phase == ABSENT or state.launch != self.launch:
            return Result(LOST, "it was deleted")
        if state.phase == BROKEN:
            return self.explain_broken(state)
        self.slice_news.say(f"{self.slice.name}: {state.detail}")
        if self.workers_started:
            if time.monotonic() - self.last_heard > 2 * self.patience:
                return Result(LOST, "worker 0 stopped answering")
        elif state.phase == READY:
            return self.start(state)
        elif time.monotonic() - self.began > self.max_wait:
            return Result(FAILED, f"no capacity within --max-wait; the slice was {state.detail}")
        return None

    def listen(self, has_ended: bool) -> None:
        """Reads the heartbeat, and shows what is new in worker 0's log."""
        beat = self.launch.heartbeat()
        if not beat:
            return
        if beat != self.last_beat:
            self.last_beat, self.last_heard = beat, time.monotonic()
        if not beat.can_release:
            self.release_news.say(
                f"Warning: {self.slice.name} has not shown that it can delete itself ({beat.release_problem}). "
                f"Keep this command running, or it may go on BILLING after the run.\n  {self.slice.how_to_stop_paying}"
            )
        elif not has_ended:
            self.release_news.say(
                f"{self.slice.name} may delete itself, so the run no longer needs this machine to end."
            )
        if beat.log_bytes > self.shown_bytes:
            text = gcloud.read(self.launch.log_url(0), self.shown_bytes)
            gcloud.show(text)
            self.shown_bytes += len(text)

    def explain_broken(self, state: State) -> Result:
        """Tells a slice that is worth asking for again from one that is not."""
        if preflight.ADDRESS_QUOTA in state.detail:
            return Result(FAILED, f"the slice is {state.detail}. {preflight.ADDRESS_ADVICE}")
        # Google has the same limit, and fails the request when it passes.
        if not self.workers_started and state.detail.startswith("FAILED") and self.launch.age >= self.max_wait:
            return Result(FAILED, f"no capacity within --max-wait; the slice was {state.detail}")
        return Result(LOST, f"it is {state.detail}")

    def start(self, state: State) -> Result | None:
        problem = self.starter.start(state.workers)
        if not problem:
            self.workers_started, self.last_heard = True, time.monotonic()
            say(f"All {len(state.workers)} workers are started.")
        elif self.starter.has_given_up:
            return Result(FAILED, problem)
        else:
            self.start_news.say(f"Trying again, since {problem}")
        return None
