"""What must hold whatever a run minimises: meshes and accumulation, resuming, exports, costs and reports."""

import functools
import shutil
import signal

import jax
import numpy as np
import pytest
import support
from support import finish, metrics, objectives, start, weights
from support.objectives import ALBERT, DEBERTA, ELECTRA, OUTPUTS, RELATIONS, TEACHER

from bertjax import plan, report
from bertjax.interop import loader
from bertjax.model.config import Execution, ModelConfig
from bertjax.system import cli
from bertjax.training import sharding, state, step, step_cost
from bertjax.training.optimizer import Optimizer

VARIANTS = {"electra": ELECTRA, "deberta": DEBERTA, "outputs": OUTPUTS, "relations": RELATIONS, "albert": ALBERT}
BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"


def three_steps(objective, data=1, fsdp=1, model=1, accumulation=1, **execution):
    """With dropout and sampling on: every metric of each step, and the last state."""
    mesh = sharding.make_mesh({"data": data, "fsdp": fsdp, "model": model}, jax.devices()[: data * fsdp * model])
    train_step = step.make_step(objective.loss(Execution(**execution)), Optimizer(), mesh, accumulation=accumulation)
    trace = []
    with jax.set_mesh(mesh):
        current = state.initial(objectives.randomized(objective.shapes()), mesh, constants=objective.constants)
        for index in range(3):
            batch = sharding.put_local_rows(objectives.rows_for(objective, seed=index), mesh)
            current, found = train_step(current, batch, step.Controls.of(index, 1e-3, 0))
            trace.append(found.read())
    return trace, current


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_meshes_and_accumulation_change_nothing(name, teacher, tmp_path):
    objective = objectives.resolve(tmp_path, objectives.with_teacher(VARIANTS[name], teacher))
    expected, _ = three_steps(objective)
    for layout in ({"fsdp": 2, "model": 2}, {"data": 4, "accumulation": 2, "scan": True, "remat": True}):
        trace, last = three_steps(objective, **layout)
        for found, wanted in zip(trace, expected, strict=True):
            assert found == pytest.approx(wanted, rel=2e-5, abs=1e-5), layout
        for path, array in jax.tree.leaves_with_path(last):  # The teacher's and the generator's too.
            if jax.tree_util.keystr(path, simple=True, separator="/").endswith(("/word", "layers/output/kernel")):
                assert array.addressable_shards[0].data.size * 4 == array.size, path


@pytest.mark.slow
@pytest.mark.parametrize("name", VARIANTS)
def test_a_killed_run_resumes_bit_for_bit(name, micro, teacher, tmp_path):
    keys = objectives.with_teacher(VARIANTS[name], teacher) | {"data.parallel": False, "data.eval_rows": 8}
    flags = [*micro, *objectives.as_flags(keys)]
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    codes, logs = finish(start(flags, whole))
    assert codes == [0], logs
    codes, logs = finish(start(flags, broken, "kill:7"))
    assert codes == [-signal.SIGKILL], logs

    unfinished, finished = loader.load(broken), loader.load(whole)
    assert jax.tree.map(np.shape, unfinished.params) == jax.tree.map(np.shape, finished.params)
    assert cli.run(report.main, [str(broken), str(whole)]) == 0
    page = (broken / "report.html").read_text()
    assert page.count("<h3>Attention</h3>") == 2
    assert "teacher" not in (broken / "checkpoints/6/params/_METADATA").read_text()

    codes, logs = finish(start(flags, broken))
    assert codes == [0] and "Resuming from step 6." in logs[0], logs
    np.testing.assert_equal(weights(broken), weights(whole))
    assert metrics(broken) == metrics(whole)
    assert {row["phase"] for row in metrics(whole, "eval")} == {1, 2}
    if keys.get("objective") == "replaced_tokens":
        np.testing.assert_equal(loader.load(broken / "generator").params, loader.load(whole / "generator").params)


@pytest.mark.slow
def test_a_teacher_that_changed_before_a_resume_is_refused(nano, teacher, tmp_path, capsys):
    own = shutil.copytree(teacher, tmp_path / "teacher")
    flags = [*nano, *objectives.as_flags(OUTPUTS | {"teacher": own}), "--workdir", tmp_path / "run"]
    assert support.run_train(*flags) == 0
    card = (tmp_path / "run/model/README.md").read_text()
    assert "random weights" not in card and "distill.temperature: 2.0" in card and str(own) not in card

    shutil.rmtree(tmp_path / "run/model")
    objectives.save_model(own, seed=2)
    assert support.run_train(*flags) == 1
    assert "teacher has other contents" in capsys.readouterr().err
    assert support.run_train(*flags, f"--config.teacher={teacher}") == 0  # The first one, in another place.


@pytest.mark.slow
def test_transformers_opens_both_networks_of_electra_tiny(shared, tmp_path):
    import transformers

    keys = {"data.corpus": shared / "data/wikipedia/wiki_00", "steps": 100, "data.eval_rows": 64, "log_every": 10}
    assert support.run_train("--config=configs/electra_tiny.py", *objectives.as_flags(keys), "--workdir", tmp_path) == 0
    first, *_, last = metrics(tmp_path, "train")
    assert last["replaced_loss"] < 0.7 * first["replaced_loss"] and last["masked_lm_loss"] < first["masked_lm_loss"] - 1
    for folder, their_class in (("model", "ElectraForPreTraining"), ("generator", "ElectraForMaskedLM")):
        _, found = getattr(transformers, their_class).from_pretrained(tmp_path / folder, output_loading_info=True)
        assert not any(found.values()), found


@pytest.mark.slow
def test_transformers_opens_a_student_of_bert_tiny(shared, tmp_path):
    import transformers

    keys = {"teacher": BERT_TINY, "data.corpus": shared / "data/wikipedia/wiki_00", "data.held_out": 0}
    keys |= {"steps": 4, "batch_size": 4, "phases.1.length": 128, "phases.1.batch_scale": 1}
    assert support.run_train("--config=configs/distill.py", *objectives.as_flags(keys), "--workdir", tmp_path) == 0
    student, found = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "model", output_loading_info=True)
    assert not any(found.values()), found
    assert (student.config.num_hidden_layers, student.config.hidden_size) == (1, 128)
    assert loader.load(tmp_path).history.base_model == BERT_TINY


def test_the_flops_of_every_pass_are_counted(teacher, tmp_path):
    """On full rows of one example. The count takes each encoder's last layer as whole, as BERT's MFU always has."""
    tokens, pairs, masked = 32, 32**2, 5
    workload = step_cost.Workload(tokens, pairs, masked)

    def layers(count, hidden, inner):
        return count * (tokens * (4 * hidden**2 + 2 * hidden * inner) + 2 * hidden * pairs)

    def head(positions, hidden, width):
        return positions * width * (hidden + TEACHER.vocab_size)

    def relations(hidden):
        return 3 * (tokens * hidden**2 + pairs * hidden)

    def counted(keys):
        return step_cost.step_flops(
            objectives.resolve(tmp_path, objectives.with_teacher(keys, teacher)).passes, workload
        )

    # Multiply-adds: 6 FLOPs each in a network that learns, and 2 in a teacher.
    discriminator = layers(2, 16, 32) + tokens * 12 * 16
    generator = layers(2, 8, 16) + tokens * 12 * 8 + head(masked, 8, 12)
    assert counted(ELECTRA) == 6 * (discriminator + generator)
    student, taught = layers(2, 16, 32) + head(tokens + masked, 16, 16), layers(3, 16, 32) + head(tokens, 16, 16)
    assert counted(OUTPUTS) == 6 * student + 2 * taught
    assert counted(RELATIONS) == 6 * (layers(1, 24, 32) + relations(24)) + 2 * (layers(1, 16, 32) + relations(16))


def test_the_memory_estimate_holds_a_students_logits_and_its_relations():
    step_bytes = functools.partial(
        step_cost.step_bytes,
        batch=step_cost.BatchShape(rows=4, length=512, predictions=80),
        execution=Execution(),
        mesh={"data": 1, "fsdp": 1, "model": 1},
        accumulation=1,
    )
    model = ModelConfig(hidden_size=16, num_attention_heads=1, intermediate_size=16)
    plain = step_bytes([step_cost.Pass(model)])
    assert step_bytes([step_cost.Pass(model, scores_every_token=True)]) > plain + 4 * 512 * model.vocab_size * 4
    assert step_bytes([step_cost.Pass(model, relation_heads=48)]) > plain + 4 * 48 * 512**2 * 4


def test_plan_needs_no_teacher_on_this_machine(capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # So that what the command sets is undone.
    flags = ["--config=configs/distill.py", "--config.data.corpus=any", "--config.teacher=gs://any/teacher"]
    assert cli.run(plan.main, [*flags, "--tpu=v5e-8"]) == 0
    said = capsys.readouterr()
    assert "assumes BERT-Base's shape" in said.err and "Model: 66,987,066 parameters" in said.out
