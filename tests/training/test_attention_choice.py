"""The choice of attention. The interpreted GPU kernel stands in for a kernel of this platform, and no clock is read."""

import dataclasses
import logging

import jax
import pytest
import support
from support import objectives, programs

from bertjax.config import pretraining
from bertjax.errors import UserError
from bertjax.model import attention
from bertjax.model.config import Execution, ModelConfig
from bertjax.planning import compiling
from bertjax.pretraining import recipe
from bertjax.pretraining.placement import Placement
from bertjax.system import files
from bertjax.training import autotune, sharding
from bertjax.training.optimizer import Schedule

CONFIG = ModelConfig(hidden_size=32, num_attention_heads=2)


@pytest.fixture
def record(tmp_path):
    return files.path(tmp_path) / "attention.json"


@pytest.fixture
def choose(record, monkeypatch, caplog):
    monkeypatch.setattr(autotune, "log", logging.getLogger(__name__))  # Commands stop "bertjax" propagating.
    mesh = sharding.make_mesh({"data": 2, "fsdp": 1, "model": 1}, jax.devices()[:2])
    return lambda requested, config=CONFIG: autotune.choose_attention(
        requested, config, Execution(), mesh, 2, 12, record
    )


@pytest.fixture
def seconds(monkeypatch):
    """What timing will find. Timing anything that is not in it fails."""
    found = {}
    monkeypatch.setattr(autotune, "_kernels", lambda platform: ["gpu"])
    monkeypatch.setattr(autotune, "time_runs", lambda trials: {name: found[name] for name in trials})
    return found


def test_a_cpu_tries_nothing_and_warns_of_a_kernel_that_it_cannot_run(choose, record, monkeypatch, caplog):
    monkeypatch.delattr(autotune, "_working_trials")
    assert choose("auto") == "plain" and not caplog.text and not record.exists()
    assert choose("tpu") == "plain" and "does not run on a cpu" in caplog.text


def test_a_model_whose_attention_has_a_bias_gets_plain_attention_without_a_trial(choose, seconds, caplog):
    relative = ModelConfig(hidden_size=32, num_attention_heads=2, relative_attention="scalar")
    assert choose("auto", relative) == "plain" and not caplog.text
    assert choose("gpu", relative) == "plain" and "relative bias" in caplog.text


def test_cudnn_is_tried_only_in_bfloat16_and_without_dropout(record, monkeypatch, caplog):
    monkeypatch.setattr(autotune, "log", logging.getLogger(__name__))
    monkeypatch.setattr(autotune, "_kernels", lambda platform: ["gpu", "cudnn"])
    monkeypatch.setattr(autotune.AttentionTrial, "error", lambda trial, kernel: 0.0)
    monkeypatch.setattr(autotune, "time_runs", lambda runs: {name: 1.0 / (1 + at) for at, name in enumerate(runs)})
    mesh = sharding.make_mesh({"data": 1, "fsdp": 1, "model": 1}, jax.devices()[:1])

    def choose(requested, dropout, dtype):
        record.unlink(missing_ok=True)
        config = dataclasses.replace(CONFIG, attention_probs_dropout_prob=dropout)
        return autotune.choose_attention(requested, config, Execution(dtype), mesh, 2, 12, record)

    assert choose("auto", 0.0, "bfloat16") == "cudnn"
    assert choose("auto", 0.1, "bfloat16") == choose("auto", 0.0, "float32") == "gpu" and not caplog.text
    assert choose("cudnn", 0.1, "bfloat16") == "gpu" and "no dropout" in caplog.text

    # A teacher and its student may have one shape, and dropout in only one of them.
    assert choose("auto", 0.0, "bfloat16") == "cudnn"
    assert autotune.choose_attention("auto", CONFIG, Execution("bfloat16"), mesh, 2, 12, record) == "gpu"
    assert sorted(files.read_json(record).values()) == ["cudnn", "gpu"]


@pytest.mark.parametrize(
    ("dropout", "dtype", "expected"),
    [(0.0, "bfloat16", "cudnn"), (0.1, "bfloat16", "plain"), (0.0, "float32", "plain")],
)
def test_a_plan_counts_on_cudnn_only_where_a_run_would_take_it(dropout, dtype, expected):
    config = dataclasses.replace(CONFIG, attention_probs_dropout_prob=dropout)
    assert autotune.expected_attention("cudnn", config, dtype, "gpu") == expected
    assert autotune.expected_attention("cudnn", config, dtype, "tpu") == "plain"


def test_a_cpu_keeps_its_tiles(record):
    run, _ = programs.stock_phases("modern_base")
    mesh = sharding.make_mesh({"data": 1, "fsdp": 1, "model": 1}, jax.devices()[:1])
    for execution in (run.execution("cpu"), Execution.on("cpu")):
        assert autotune.choose_attention("auto", CONFIG, execution, mesh, 2, 2048, record) == attention.IN_TILES
    assert dataclasses.replace(run, attention="plain").execution("cpu").attention == "plain"


def test_an_unknown_name_is_refused(choose):
    with pytest.raises(UserError, match="attention='flash' is not one of auto, plain"):
        choose("flash")


@pytest.mark.parametrize("fastest", ["plain", "gpu"])
def test_the_fastest_is_kept_on_resume_but_not_on_other_hardware(choose, record, seconds, fastest):
    seconds.update({"plain": 2.0, "gpu": 2.0, fastest: 1.0})
    assert choose("auto") == fastest
    seconds[fastest] = 3.0
    assert choose("auto") == fastest
    record.write_text(record.read_text().replace("cpu", "TPU v4"))
    assert choose("auto") != fastest


@pytest.mark.parametrize("content", ["", '{"cpu, float32, 1 ro', "[]"])
def test_an_empty_or_cut_short_record_is_chosen_again(choose, record, seconds, content):
    record.write_text(content)
    seconds.update(plain=2.0, gpu=1.0)
    assert choose("auto") == "gpu"
    assert list(files.read_json(record).values()) == ["gpu"]


def test_a_kernel_asked_for_by_name_is_not_timed(choose, seconds):
    assert choose("gpu") == "gpu"


@pytest.mark.parametrize("other_host", [5.0, float("inf")])
def test_the_slowest_host_decides(choose, seconds, monkeypatch, other_host):
    def with_another_host(values):
        return jax.numpy.array([values, [values[0], other_host] if len(values) == 2 else values])

    monkeypatch.setattr(autotune, "_from_all_hosts", with_another_host)
    seconds.update(plain=2.0, gpu=1.0)
    assert choose("auto") == "plain"


def test_a_kernel_that_failed_once_is_tried_again_at_the_next_start(choose, seconds, monkeypatch):
    seconds.update(plain=2.0, gpu=1.0)
    with monkeypatch.context() as for_now:
        for_now.setattr(autotune.AttentionTrial, "error", lambda trial, kernel: refuses(*[None] * 4))
        assert choose("auto") == "plain"
    assert choose("auto") == "gpu"


def test_networks_with_heads_of_different_sizes_are_timed_apart(choose, seconds, monkeypatch):
    monkeypatch.setattr(autotune.AttentionTrial, "error", lambda trial, kernel: 0.0)
    seconds.update(plain=1.0, gpu=2.0)
    assert choose("auto", ModelConfig(hidden_size=8, num_attention_heads=2)) == "plain"
    seconds.update(plain=2.0, gpu=1.0)
    assert choose("auto") == "gpu"


def refuses(query, key, value, pattern):
    raise RuntimeError("out of shared memory")


def ignores_dropout(query, key, value, pattern):
    return attention.plain(query, key, value, pattern.replace(query_codes=None, key_codes=None))


def loses_a_gradient(query, key, value, pattern):
    return attention.plain(query, jax.lax.stop_gradient(key), value, pattern)


@pytest.mark.parametrize(
    ("kernel", "warning"),
    [(refuses, "out of shared memory"), (ignores_dropout, "away from plain"), (loses_a_gradient, "away from plain")],
)
def test_a_faulty_kernel_is_dropped_with_a_warning(choose, seconds, monkeypatch, caplog, kernel, warning):
    monkeypatch.setattr(attention, "KERNELS", attention.KERNELS | {"faulty": "math"})
    monkeypatch.setattr(autotune, "_kernels", lambda platform: ["faulty"])
    monkeypatch.setattr(attention.fused_attention, "attend", lambda module, *inputs: (kernel(*inputs), None))
    # A config of its own, so that no other test's compilation is reused.
    config = ModelConfig(hidden_size=32, num_attention_heads=2, vocab_size=len(kernel.__name__))
    assert choose("auto", config) == "plain"
    assert warning in caplog.text


def test_each_network_of_a_step_keeps_its_own_choice(record, monkeypatch, tmp_path):
    objective = objectives.resolve(tmp_path, objectives.ELECTRA)
    chosen = {objective.model: "gpu", objective.generator: attention.DROPOUT_APART}
    monkeypatch.setattr(autotune, "choose_attention", lambda requested, model, *rest: chosen[model])
    used = set()
    attend = attention.attend_with_highest

    def watched(query, key, value, pattern, implementation, bias=None):
        used.add((query.shape[2], implementation))
        return attend(query, key, value, pattern, "plain", bias)

    monkeypatch.setattr(attention, "attend_with_highest", watched)
    settings = pretraining.check(support.load_config(support.NANO, **{"data.corpus": "any"}))
    phase = recipe.Phase(1, 0, 1, 8, 1e-3, Schedule(0.0), objective)
    placement = Placement.here(settings.run, recipe.Recipe([phase], schedule_per_phase=False))
    _, arguments = compiling.step_and_shapes(phase, settings.run.optimizer, Execution(), placement.mesh, 1)
    train_step = placement.make_step(phase, record)
    used.clear()
    with jax.set_mesh(placement.mesh):
        train_step.trace(*arguments)
    assert used == {(model.num_attention_heads, name) for model, name in chosen.items()}
