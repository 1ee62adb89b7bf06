"""`bertjax check`, on simulated CPU devices. No test asks how fast anything is."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import types

import jax
import numpy as np
import pytest
import support
from hypothesis import given
from hypothesis import strategies as st

from bertjax import check, checking
from bertjax.checking import against_cpu, devices, input_speed, results, storage
from bertjax.errors import EXIT_RETRY, Outage
from bertjax.model import attention
from bertjax.model.config import Execution, ModelConfig
from bertjax.pretraining import alternatives
from bertjax.system import cli, files, lock
from bertjax.training import compiler_options

NAMES = [one.name for one in checking.CHECKS]
DEVICE_CHECKS = ["devices", "hosts", "collective", "tpu_kernel", "gpu_kernel", "against_cpu"]
QUICK = ["tpu_kernel", "checkpoint", "disk", "input"]  # These compile no training step.
SOUND = ("pass", "warn")  # A slow input is only a warning.


def read(output):
    return {one["name"]: one for one in json.loads(output.read_text())["checks"]}


def statuses(found):
    return {name: one["status"] for name, one in found.items()}


@pytest.fixture
def run_check(tmp_path, monkeypatch):
    """Runs the named checks and those that they need. Returns the exit code and the findings."""
    monkeypatch.setattr(input_speed, "_MOST_BATCHES", 2)
    everything = checking.CHECKS

    def call(names, *flags):
        wanted = set(names)
        for one in reversed(everything):
            if one.name in wanted:
                wanted.update(one.needs)
        monkeypatch.setattr(checking, "CHECKS", [one for one in everything if one.name in wanted])
        code = cli.run(check.main, [*map(str, flags), f"--output={tmp_path / 'check.json'}"])
        return code, read(tmp_path / "check.json")

    return call


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.parametrize("names", [QUICK, pytest.param(NAMES, marks=pytest.mark.slow)], ids=["most", "all"])
def test_it_passes_here_and_leaves_a_running_run_untouched(run_check, tmp_path, names):
    workdir = tmp_path / "private-run"
    files.write_text(workdir / "checkpoints/1/weights", "those of the run")
    files.write_text(workdir / "attention.json", "{}")
    flags = support.write_inputs(tmp_path)
    with lock.hold(files.path(workdir)):
        before = contents(workdir)
        code, found = run_check(names, *flags, "--workdir", workdir)
        assert contents(workdir) == before
    assert not (tmp_path / "store").exists()

    assert code == 0 and set(found) >= set(names)
    if "step" in names:
        assert found.pop("input")["status"] in SOUND
        for figure in ("GiB", "tokens/s", "`plan` estimates"):
            assert found["step"]["detail"].count(figure) >= 2  # For each phase.
        assert "MFU" not in found["step"]["detail"]  # A CPU has no peak.
    else:
        assert found.pop("input")["detail"].count("batches come") == 2
    assert set(statuses(found).values()) == {"pass"}

    text = (tmp_path / "check.json").read_text()
    assert json.loads(text)["versions"]["jax"] == jax.__version__ and json.loads(text)["hardware"]["devices"] == 4
    assert "on a sample" in text
    assert tmp_path.name not in text and "private" not in text and f'"{socket.gethostname()}"' not in text


def test_a_workdir_that_did_not_exist_stays_absent(run_check, tmp_path):
    code, found = run_check(["disk"], "--workdir", tmp_path / "runs/new")
    assert code == 0 and found["workdir"]["status"] == "pass"
    assert not (tmp_path / "runs").exists()


def test_an_unwritable_workdir_fails_and_its_name_is_printed_but_not_reported(run_check, tmp_path, capsys):
    (tmp_path / "private").write_text("a file")
    code, found = run_check(["checkpoint"], "--workdir", tmp_path / "private/run")
    assert code == 1 and found["workdir"]["status"] == "fail" and found["checkpoint"]["status"] == "skipped"
    assert "Not a directory" in found["workdir"]["detail"] and "Choose a --workdir" in found["workdir"]["detail"]
    assert "private/run" in capsys.readouterr().out
    assert "private" not in (tmp_path / "check.json").read_text()


@given(st.text("тайный", min_size=1))
def test_an_errors_message_stays_out_of_the_detail(secret):
    for error in (OSError(13, secret, secret), RuntimeError(f"INTERNAL: gs://{secret}"), KeyError(secret)):
        assert results.from_error(error, "Advice.").detail.isascii()


def test_a_wrong_kernel_fails_until_the_advice_is_followed(run_check, monkeypatch):
    def leaks_between_examples(kernel, query, key, value, pattern):
        one_example = pattern.replace(query_examples=0 * pattern.query_examples, key_examples=0 * pattern.key_examples)
        return attention.plain(query, key, value, one_example), None

    monkeypatch.setattr(attention.fused_attention, "attend", leaks_between_examples)
    # A model of its own, so that no compilation is shared with other tests.
    monkeypatch.setattr(devices, "_TINY", ModelConfig(hidden_size=32, num_attention_heads=2, vocab_size=1))
    code, found = run_check(["tpu_kernel"])
    assert code == 1 and found["tpu_kernel"]["status"] == "fail"
    assert "away from plain attention" in found["tpu_kernel"]["detail"]
    assert "--config.attention=plain" in found["tpu_kernel"]["detail"]

    flags = ["--config=configs/smoke.py", "--config.attention=plain"]
    code, found = run_check(["tpu_kernel"], *flags)
    assert code == 0 and found["tpu_kernel"]["status"] == "warn"


def test_a_wrong_sum_fails(run_check, monkeypatch):
    monkeypatch.setattr("bertjax.checking.devices.jnp", types.SimpleNamespace(sum=lambda rows, axis: rows[1:].sum(0)))
    code, found = run_check(["against_cpu"])
    assert code == 1 and found["collective"]["status"] == "fail" and found["against_cpu"]["status"] == "skipped"


@pytest.mark.slow
@pytest.mark.parametrize("loses_a_device, status", [(False, "pass"), (True, "fail")])
def test_steps_may_differ_from_the_cpus_by_rounding_alone(run_check, monkeypatch, loses_a_device, status):
    train = against_cpu._train

    def as_on_a_tpu(rows, mesh, execution):
        if mesh.size == 1:
            return train(rows, mesh, execution)
        weights = np.array(rows["masked_weights"])
        if loses_a_device:
            weights[: len(weights) // mesh.size] = 0
        return train(rows | {"masked_weights": weights}, mesh, Execution.on("tpu"))

    monkeypatch.setattr(against_cpu, "_train", as_on_a_tpu)
    _, found = run_check(["against_cpu"])
    assert found["against_cpu"]["status"] == status


def test_a_fine_tuning_config_says_what_is_skipped(run_check, tmp_path):
    code, found = run_check(["step", "input"], "--config=configs/finetune/classify.py", "--workdir", tmp_path / "run")
    assert code == 0
    for name in ("config", "step", "input"):
        assert found[name]["status"] == "skipped" and "fine-tuning" in found[name]["detail"]


def test_a_batch_that_does_not_split_fails_with_its_cause(run_check, tmp_path, capsys):
    code, found = run_check(["step"], *support.write_inputs(tmp_path), "--config.batch_size=6")
    assert code == 1 and found["config"]["status"] == "fail" and found["step"]["status"] == "skipped"
    assert "batch_size=6 does not split" in capsys.readouterr().out


@pytest.mark.parametrize("free, status", [(1e3, "fail"), (1e5, "warn"), (1e9, "pass")])
def test_room_on_disk_is_judged_by_the_runs_checkpoints(run_check, tmp_path, monkeypatch, free, status):
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=free))
    _, found = run_check(["config", "disk"], *support.write_inputs(tmp_path), "--workdir", tmp_path / "run")
    assert found["disk"]["status"] == status


def test_an_outage_is_no_failure(run_check, tmp_path, monkeypatch):
    def unavailable(context):
        raise Outage("The bucket keeps failing.")

    monkeypatch.setattr(storage, "check_write", unavailable)
    code, found = run_check(["workdir"], "--workdir", tmp_path)
    assert code == EXIT_RETRY and found["workdir"]["status"] == "skipped"


def test_an_input_that_is_too_slow_is_a_warning():
    assert input_speed._judge(1, rate=9.0, step_seconds=0.1).status == "warn"
    assert input_speed._judge(1, rate=11.0, step_seconds=0.1).status == "pass"


def test_only_a_bounded_sample_of_an_endless_corpus_is_read(tmp_path):
    endless = types.SimpleNamespace(sentences=lambda: iter(lambda: "word " * 200, None))
    corpus = [types.SimpleNamespace(items=[endless] * 1000)] * 2
    assert input_speed._write_sample(corpus, files.path(tmp_path / "sample")) == input_speed.SAMPLE_CHARACTERS


def start(output, *flags, prelude="", devices=1):
    program = f"import sys\n{prelude}\nfrom bertjax import __main__\nsys.exit(__main__.main())"
    command = [sys.executable, "-c", program, "check", f"--output={output}", *map(str, flags)]
    environment = os.environ | {"XLA_FLAGS": os.environ["XLA_FLAGS"].replace("count=4", f"count={devices}")}
    return subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment)


def host_flags(port, host):
    return [f"--coordinator=127.0.0.1:{port}", "--num-processes=2", f"--process-id={host}"]


BARE = """
sys.modules.update(dict.fromkeys(["tensorflow", "ml_collections", "orbax", "etils", "huggingface_hub"]))
def no_network(event, arguments):
    assert event not in ("socket.connect", "socket.getaddrinfo"), event
sys.addaudithook(no_network)
"""


@pytest.mark.slow
def test_the_devices_are_checked_with_no_tensorflow_ml_collections_orbax_etils_or_network(tmp_path):
    flags = ["--config=configs/large.py", f"--workdir={tmp_path / 'run'}"]
    codes, logs = support.finish(start(tmp_path / "check.json", *flags, prelude=BARE, devices=2))
    assert codes == [0], logs
    found = read(tmp_path / "check.json")
    assert statuses(found) == dict.fromkeys(NAMES, "skipped") | dict.fromkeys(DEVICE_CHECKS, "pass")
    assert "ml_collections" in found["step"]["detail"] and "etils" in found["checkpoint"]["detail"]


@pytest.mark.slow
def test_it_passes_on_two_processes(tmp_path):
    port, flags = support.free_port(), [*support.write_inputs(tmp_path), f"--workdir={tmp_path / 'run'}"]
    codes, logs = support.finish(
        *(start(tmp_path / f"{host}.json", *flags, *host_flags(port, host)) for host in (0, 1))
    )
    assert codes == [0, 0], logs
    found = read(tmp_path / "0.json")
    assert found == read(tmp_path / "1.json") and not (tmp_path / "run").exists()
    assert found.pop("input")["status"] in SOUND
    assert set(statuses(found).values()) == {"pass"} and "2 hosts" in found["hosts"]["detail"]


ONLY_A_KERNEL = """
from bertjax import checking
def judge(context):
    return checking.CheckResult("fail" if "--process-id=1" in sys.argv else "pass", "A kernel.")
checking.CHECKS = [checking.Check("kernel", judge, "")]
"""


@pytest.mark.slow
def test_one_hosts_failure_is_every_hosts(tmp_path):
    port = support.free_port()
    started = [start(tmp_path / f"{host}.json", *host_flags(port, host), prelude=ONLY_A_KERNEL) for host in (0, 1)]
    codes, logs = support.finish(*started)
    assert codes == [1, 1], logs
    assert read(tmp_path / "0.json")["kernel"]["detail"] == "On host 1: A kernel."


@pytest.mark.slow
@pytest.mark.parametrize("present", [0, 1])
def test_a_host_that_never_joins_fails_the_check(tmp_path, present):
    flags = [*host_flags(support.free_port(), present), "--join-timeout=2"]
    codes, logs = support.finish(start(tmp_path / "check.json", *flags))
    assert codes == [1], logs
    found = read(tmp_path / "check.json")["hosts"]
    assert found["status"] == "fail" and "Not all hosts joined" in found["detail"]
    assert "127.0.0.1" not in found["detail"]


def test_the_report_replaces_no_other_kind_of_file(bucket, monkeypatch, capsys):
    monkeypatch.setattr(checking, "CHECKS", checking.CHECKS[:1])
    file = bucket.root / "config.json"
    file.write_text('{"steps": 1}')
    for output in (file, "gs://stand-in/config.json"):
        assert cli.run(check.main, [f"--output={output}"]) == 1
        assert "left alone" in capsys.readouterr().err and file.read_text() == '{"steps": 1}'
    assert [cli.run(check.main, [f"--output={bucket.root}/check.json"]) for _ in range(2)] == [0, 0]


@pytest.mark.slow
def test_the_step_is_timed_with_each_alternative_and_a_refusal_is_told(run_check, nano, tmp_path, monkeypatch):
    monkeypatch.setattr(alternatives, "for_a_tpu", lambda mesh: [alternatives.OVERLAPPED, alternatives.ONE_HOT])
    monkeypatch.setattr(compiler_options, "for_step", lambda device, on: {"xla_none": "true"} if on else None)
    code, found = run_check(["step"], *nano, "--workdir", tmp_path / "run")
    assert code == 0
    assert re.search(r"Collectives: default [\d,.]+ ms, overlapped is refused.*xla_none", found["step"]["detail"])
    assert re.search(r"gradient: scatter [\d,.]+ ms, one-hot [\d,.]+ ms", found["step"]["detail"])
