import json

import numpy as np
import pytest
from reporting.test_report import page_of

from bertjax.reporting import forecast


def run_of(steps, loss_at, eval_every=50):
    """The lines of a run whose rate is level, and then falls to 0. `loss_at` takes the rates' sum and the rate."""
    rates = np.minimum(1, 2 * (1 - np.arange(steps) / steps))
    lines = []
    for step in range(10, steps + 1, 10):
        lines.append({"split": "train", "step": step, "phase": 1, "learning_rate": rates[step - 1]})
        if step % eval_every == 0:
            loss = loss_at(rates[:step].sum(), rates[step - 1])
            lines.append({"split": "eval", "step": step, "phase": 1, "loss": loss, "masked_lm_loss": loss})
    return lines


def gaining(total, rate):
    return 3 + 9 * total**-0.3 + 0.4 * rate


def test_the_forecast_runs_from_the_same_gain_again_to_what_steps_gain_without_the_cooldown():
    short, long = run_of(500, gaining), run_of(1000, gaining)
    low, high = forecast.at_twice_the_steps(short, "loss")
    assert low == pytest.approx(2 * short[-1]["loss"] - gaining(250, 1))
    assert high == pytest.approx(long[-1]["loss"], abs=0.02)
    only_noise = run_of(500, lambda total, rate: 3 + rate)
    assert forecast.at_twice_the_steps(only_noise, "loss")[1] == pytest.approx(only_noise[-1]["loss"], abs=1e-6)
    assert forecast.at_twice_the_steps(run_of(500, gaining, eval_every=250), "loss") is None


@pytest.mark.parametrize(
    ("lines", "phrases"),
    [
        (
            run_of(500, gaining),
            ["to use context", "still gains", "give 3.9", " to 4.2", "an estimate"],
        ),
        (run_of(500, lambda total, rate: 6.45), ["little more than how common", "stopped gaining"]),
        (run_of(500, lambda total, rate: 4 + total / 100), ["getting worse"]),
        (run_of(50, gaining), ["too early to say"]),
        (
            [{"split": "eval", "step": 0, "phase": 1, "loss": 4, "masked_lm_loss": 4}, *run_of(500, gaining)],
            ["no better on this text than the model that it started from", "the starting model"],
        ),
        (run_of(40, gaining), ["no held-out score"]),
    ],
)
def test_the_verdict_says_what_the_curve_shows(finished, tmp_path, lines, phrases):
    (tmp_path / "config.json").write_text((finished / "config.json").read_text())
    corpus = json.loads((finished / "corpus.json").read_text()) | {"unigram_loss": 7.0, "held_out_samples": []}
    (tmp_path / "corpus.json").write_text(json.dumps(corpus))
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    text = page_of(tmp_path / "page.html", tmp_path).text
    assert [phrase for phrase in phrases if phrase not in text] == []
