import importlib.util
import json
import re

import pytest
import support

from bertjax import plan
from bertjax.config import pretraining
from bertjax.model.config import Execution
from bertjax.planning import compiling, machines
from bertjax.pretraining import recipe
from bertjax.pretraining.inputs import resolve_model
from bertjax.system import cli
from bertjax.training import sharding

needs_libtpu = pytest.mark.skipif(importlib.util.find_spec("libtpu") is None, reason="needs libtpu: make install-tpu")


@pytest.fixture
def run(capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # So that what the command sets is undone.

    def run(name, tpu, *flags):
        code = cli.run(
            plan.main, [f"--config=configs/{name}.py", f"--tpu={tpu}", "--config.data.vocab=", *map(str, flags)]
        )
        return code, *capsys.readouterr()

    return run


def test_the_papers_slice_fits_but_is_too_large_for_the_papers_batch(run):
    code, out, log = run("large", "v4-128")
    assert code == 0 and "64 chips" in out and "batch per device: 4 rows" in out
    assert float(re.search(r"(\S+) FLOPs", out)[1]) == pytest.approx(8.2e19, rel=0.01)
    assert "too large for this batch" in log and "v4-32 suits it" in log
    assert "too large" not in run("large", "v4-32")[2] + run("large_lamb", "v4-128")[2]
    assert "bounded by traffic" in run("large", "v6e-256")[1]


def test_accumulation_is_chosen_to_fit_and_suggested_when_it_is_not(run):
    code, out, _ = run("large", "v5e-4")
    chosen = int(re.findall(r"accumulation (\d+)", out)[-1])
    assert code == 0 and chosen > 1
    code, _, log = run("large", "v5e-4", "--config.accumulation=1")
    assert code == 1 and f"--config.accumulation={chosen}" in log and "--config.remat=True" in log


@pytest.mark.parametrize(
    "tpu, message", [("v4-100", "comes as v4-8"), ("a100", "not a TPU type"), ("v4-1024", "does not split")]
)
def test_a_slice_that_cannot_work_is_refused(run, tpu, message):
    code, _, log = run("large", tpu)
    assert code == 1 and message in log


def test_the_launcher_gets_the_paths_as_json(run):
    code, out, _ = run("base", "v4-32", "--json", "--config.data.corpus=/nowhere,tfds:x")
    assert code == 0 and json.loads(out)["paths"]["data.corpus"] == ["/nowhere", "tfds:x"]


def test_epochs_come_from_an_existing_store(micro, finished, capsys):
    assert cli.run(plan.main, [*micro, "--tpu=v5e-4", "--config.steps=1200"]) == 0
    expected = 100 * json.loads((finished / "corpus.json").read_text())["epochs"]
    assert float(re.search(r"Epochs: about ([\d.]+)", capsys.readouterr().out)[1]) == pytest.approx(expected, rel=0.1)


@needs_libtpu
def test_a_multi_host_step_moves_only_weights_and_scalars_between_chips():
    shape = {"model.hidden_size": 128, "model.num_hidden_layers": 2, "model.intermediate_size": 256, "batch_size": 512}
    settings = pretraining.check(support.load_config("configs/smoke.py", **shape))
    found = recipe.build(settings, resolve_model(settings, None, None))
    mesh = sharding.make_mesh({"data": 16, "fsdp": 1, "model": 1}, machines.describe_slice("v5e-16").devices())
    assert len({device.process_index for device in mesh.devices.flat}) == 4
    moved = compiling.collectives(
        compiling.lower(found.phases[0], settings.run.optimizer, Execution.on("tpu"), mesh, 1).compile()
    )
    largest_weight = 1024 * 128 * 4  # The embedding table. An activation of the whole batch is 16 times that or more.
    # The compiler overlaps a weight's gradient with its sum by passing shards of it round a ring.
    passed_round = {c for c in moved if c.kind == "collective-permute" and c.size <= largest_weight // 16}
    assert {c.kind for c in set(moved) - passed_round} - {"reduce-scatter"} == {"all-reduce", "all-gather"}
    assert max(collective.size for collective in moved) <= 1.1 * largest_weight


@needs_libtpu
@pytest.mark.slow
@pytest.mark.large
@pytest.mark.parametrize(
    "name, tpu",
    [
        *(("large", tpu) for tpu in ("v4-128", "v5litepod-64", "v5p-128", "v6e-16")),
        ("base", "v4-32"),
        ("modern_base", "v5e-16"),
        ("large_lamb", "v5e-16"),
    ],
)
def test_stock_configs_compile_and_fit_and_the_estimate_is_close(run, capsys, name, tpu):
    code, out, log = run(name, tpu, "--compile")
    with capsys.disabled():
        print(out)
    assert code == 0, log
    estimated, compiled = (
        [float(size) for size in re.findall(rf"device, {how}[^:]*: ([\d.]+)", out)] for how in ("estimated", "compiled")
    )
    assert len(compiled) == 2 and estimated == pytest.approx(compiled, rel=0.25)
