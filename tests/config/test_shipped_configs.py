import dataclasses
import pathlib
import re

import jax
import numpy as np
import pytest
import support
from support import objectives

from bertjax import config, plan, task_config
from bertjax.config import keys, pretraining
from bertjax.errors import UserError
from bertjax.interop import families, loader
from bertjax.model import parameters
from bertjax.model.config import Execution
from bertjax.model.encoder import Encoder
from bertjax.pretraining import recipe
from bertjax.pretraining.inputs import resolve_model, resolve_without_fetching
from bertjax.system import cli
from bertjax.training.loss import RowKeys

ROOT = pathlib.Path(__file__).parents[2]
SHIPPED = sorted(str(file.relative_to(ROOT)) for file in ROOT.glob("configs/**/*.py") if "finetune" not in file.parts)


def resolve(name, **flags):
    settings = pretraining.check(support.load_config(name, **{"data.corpus": "any", **flags}))
    if settings.objective_options.get("teacher"):  # One in a bucket is not opened, and stands for BERT-Base.
        elsewhere = {**settings.objective_options, "teacher": "gs://any/teacher"}
        return recipe.build(*resolve_without_fetching(dataclasses.replace(settings, objective_options=elsewhere)))
    return recipe.build(settings, resolve_model(settings, None, None))


@pytest.mark.parametrize("name", SHIPPED)
def test_every_shipped_config_resolves_and_traces(name):
    phase = resolve(name).phases[-1]
    assert families.architecture_problem(phase.model) is None
    batch = {
        key: jax.ShapeDtypeStruct((phase.batch_size, width), kind) for key, (width, kind) in phase.rows.shapes().items()
    }
    params = phase.objective.shapes() | phase.objective.constant_shapes()
    row_keys = RowKeys(dropout=None, sampling=jax.ShapeDtypeStruct((phase.batch_size,), np.uint32))
    sums = jax.eval_shape(phase.objective.loss(Execution(scan=True)).sums, params, batch, row_keys)
    assert ("next_sentence_loss" in sums) == phase.rows.next_sentence and "masked_lm_loss" in sums


@pytest.mark.parametrize(
    "name",
    [
        "large_lamb",
        "modern_tiny",
        *(pytest.param(name, marks=pytest.mark.slow) for name in ("large_wwm", "roberta", "ablations/left_to_right")),
    ],
)
def test_each_code_path_takes_a_step(micro, tmp_path, name):
    (tmp_path / "small.py").write_text(
        "from bertjax.config import stock\n"
        "def get_config():\n"
        f"    config = stock('{name}.py')\n"
        "    config.model.update(num_hidden_layers=1, hidden_size=16, num_attention_heads=2, intermediate_size=16)\n"
        "    config.update(steps=2, batch_size=16, warmup=0, phases=config.phases[-1:], log_every=1)\n"
        "    config.phases[0].length, config.data.held_out = 16, 0\n"
        "    return config\n"
    )
    assert support.run_train(*micro[1:], "--config", tmp_path / "small.py", "--workdir", tmp_path / "run") == 0
    first, _ = (row["masked_lm_loss"] for row in support.metrics(tmp_path / "run"))
    assert first == pytest.approx(np.log(len(support.PIECES)), abs=0.3)
    trained = loader.load(str(tmp_path / "run"))
    assert trained.config.causal == ("left" in name)
    initial = parameters.initialize(parameters.pretraining_shapes(trained.config), trained.config, seed=0)
    for matrix, before in parameters.flatten(initial["encoder"]["layers"]).items():
        if matrix.endswith("kernel"):
            moved = np.abs(parameters.flatten(trained.params["encoder"]["layers"])[matrix] - before).max()
            assert 1e-6 < moved < 0.05, matrix


def test_large_is_the_papers_run():
    found = resolve("configs/large.py")
    assert [(p.stop, p.batch_size, p.rows.length) for p in found.phases] == [(900_000, 256, 128), (1_000_000, 256, 512)]
    rates = [found.learning_rate(at) for at in (0, 9_999, 10_000, 899_999, 900_000)]
    assert rates == pytest.approx([0, 0.9999e-4, 0.99e-4, 1e-5, 1e-5], rel=1e-4)


def test_lamb_warms_up_again_in_its_second_phase():
    found = resolve("configs/large_lamb.py")
    assert [(phase.stop, phase.batch_size) for phase in found.phases] == [(7038, 65_536), (8601, 32_768)]
    rates = [found.learning_rate(at) for at in (1000, 7038, 7138, 7238)]
    assert rates == pytest.approx([3e-3, 0, 2e-3, 4e-3 * (1 - 200 / 1563) ** 0.5])


@pytest.mark.parametrize("name", ["electra_tiny", "electra_small", "electra_base", "electra_large", "distill"])
def test_recipes_without_a_pair_task_train_both_token_types_on_neighbouring_text(name):
    assert {phase.rows.examples for phase in resolve(f"configs/{name}.py").phases} == {"segments"}


@pytest.mark.parametrize("name, first_rate, long_rate", [("base", 8e-4, 3e-4), ("large", 3e-4, 5e-5)])
def test_modernberts_long_phase_and_dropout_are_its_authors(name, first_rate, long_rate):
    found = resolve(f"configs/modern_{name}.py")
    _, long_phase = found.phases
    rates = [found.learning_rate(step) for step in (long_phase.start - 1, long_phase.start)]
    assert rates == pytest.approx([first_rate, long_rate])

    small = dataclasses.replace(long_phase.model, hidden_size=16, num_attention_heads=2, num_hidden_layers=1)
    small = dataclasses.replace(small, vocab_size=len(support.PIECES), intermediate_size=8)
    params = objectives.randomized(parameters.pretraining_shapes(small))["encoder"]

    def drops(params):
        def apply(keys):
            return Encoder(small, Execution()).apply({"params": params}, support.random_rows(), keys)

        kept, dropped = jax.jit(lambda: (apply(None), apply(np.arange(8, dtype=np.uint32))))()
        return not np.allclose(kept, dropped, atol=1e-5)

    assert drops(params)
    params["layers"]["attention_output"]["kernel"][:] = 0
    assert not drops(params)


@pytest.mark.parametrize("name", ["roberta", "deberta_base"])
def test_a_recipe_for_far_more_text_than_its_default_corpus_is_refused_by_plan(name, capsys, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")  # So that what the command sets is undone.
    flags = [f"--config=configs/{name}.py", "--tpu=v4-128"]
    assert cli.run(plan.main, flags) == 1
    (steps,) = re.findall(r"read the corpus about 4\d\d times.*(--config\.steps=\d+)", capsys.readouterr().err)
    assert cli.run(plan.main, [*flags, steps]) == 0


def test_the_steps_that_robertas_header_names_cost_what_bert_did():
    steps, _ = re.findall(r"--config\.steps=(\d+)", (ROOT / "configs/roberta.py").read_text())
    tokens = resolve("configs/roberta.py", steps=steps).token_slots()
    assert tokens == pytest.approx(resolve("configs/base.py").token_slots(), rel=0.05)


def test_the_manual_lists_how_debertas_recipe_differs_from_the_original():
    _, _, section = (ROOT / "docs/pre-training.md").read_text().partition("- **DeBERTa-v3**")
    section, _, _ = section.partition("\n- ")
    assert [word for word in ("enhanced mask decoder", "[CLS]", "clip", "window") if word not in section] == []


def test_flags_shorten_any_recipe_and_reach_its_phases():
    found = resolve("configs/base.py", steps="2", **{"phases.1.mask_rate": 0.3})
    assert [(phase.stop, phase.rows.masking.rate) for phase in found.phases] == [(1, 0.15), (2, 0.3)]
    assert resolve("configs/base.py", steps="1e3").phases[0].stop == 900


def test_the_miniatures_have_their_published_sizes():
    for name, millions in {"tiny": 4.4, "L-6_H-256": 12.8, "L-8_H-512_A-8": 41.4}.items():
        model = resolve(f"configs/miniature.py:{name}").phases[0].model
        shapes = parameters.pretraining_shapes(model)
        assert parameters.count({part: shapes[part] for part in ("encoder", "pooler")}, model) / 1e6 == pytest.approx(
            millions, abs=0.05
        )
    with pytest.raises(UserError, match="L-12_H-768"):
        config.load("configs/miniature.py:L-3_H-128")


def test_a_config_file_may_be_saved_on_windows_and_its_typos_are_located(tmp_path):
    text = (
        "from bertjax.config import stock\ndef get_config():\n    c = stock('tiny.py')\n    c.steps = 7\n    return c\n"
    )
    (tmp_path / "my é.py").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert config.load(str(tmp_path / "my é.py")).steps == 7
    (tmp_path / "typo.py").write_text(text.replace("steps", "stpes"))
    with pytest.raises(UserError, match="typo.py, line 4.*stpes"):
        config.load(str(tmp_path / "typo.py"))


def test_an_original_bert_config_gives_the_shape(tmp_path):
    (tmp_path / "bert_config.json").write_text(
        '{"vocab_size": 1024, "hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4,'
        ' "intermediate_size": 64}'
    )
    settings = pretraining.check(support.load_config("configs/base.py", bert_config=tmp_path / "bert_config.json"))
    model = resolve_model(settings, None, 1000)
    assert (model.vocab_size, model.hidden_size, model.num_hidden_layers, model.hidden_act) == (1024, 32, 3, "gelu")


def test_the_manual_explains_every_key():
    manual = (ROOT / "docs/config.md").read_text()
    configs = [config.pretraining_defaults(), *map(task_config.defaults, ("classification", "embedding", "reranking"))]
    names = {key.dotted.replace("phases.0", "phases.N") for each in configs for key in keys.all_keys(each)}
    assert [key for key in sorted(names) if f"`{key}`" not in manual and not key.startswith("phases.1")] == []
