import time

import hypothesis
import hypothesis.strategies as st

from bertjax.model.config import ModelConfig
from bertjax.training import step_cost
from bertjax.training.metrics import Progress

WORKLOAD = step_cost.Workload(tokens=128, token_pairs=128**2, predictions=20)
PASSES = [step_cost.Pass(ModelConfig())]
METRICS = WORKLOAD._asdict() | {"loss": 1.0, "learning_rate": 1.0, "skipped_steps": 0}


@hypothesis.given(st.lists(st.floats(0, 3), min_size=60, max_size=60), st.integers(1, 30))
def test_speed_is_not_inflated_when_the_host_sees_steps_end_late(delays, log_every):
    """Each step takes a second at half of the peak rate. The first takes longer, and the host waits for its end."""
    progress = Progress(PASSES, peak_flops=2 * step_cost.step_flops(PASSES, WORKLOAD), last_step=61)
    first_ended = time.monotonic() + 100
    for done, delay in enumerate([0, *delays]):
        progress.add(METRICS, 0.0, first_ended + done + delay)
        if done % log_every == 0:
            mfu = progress.line(done + 1, METRICS, steps_left=1)["mfu"]
            assert mfu < 0.6 and (done < 20 or mfu > 0.4)
