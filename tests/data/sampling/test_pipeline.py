import collections
import dataclasses

import numpy as np
import pytest
import support
from support import TOKENIZER
from support.toy_tokenizer import END, PAD, START, TOY

from bertjax.data.sampling import examples, pipeline
from bertjax.data.sampling.held_out import evaluation_rows
from bertjax.data.sampling.masking import Masking
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.data.sampling.recipe import RowRecipe
from bertjax.errors import UserError

RECIPE = RowRecipe(64, Masking())


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return support.open_parts(tmp_path_factory.mktemp("parts"), support.as_lines(support.documents(3000)))


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(pipeline, "_WINDOW_TOKENS", 1 << 15)


def assert_same(found, expected):
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        np.testing.assert_equal(a, b)


def unmasked(rows):
    ids = rows["input_ids"].copy()
    row, slot = np.nonzero(rows["masked_weights"])
    ids[row, rows["masked_positions"][row, slot]] = rows["masked_ids"][row, slot]
    return ids


def test_a_batch_depends_on_its_step_alone(parts):
    def batches(start, rows=range(32), parallel=False):
        return list(Pipeline(parts, TOKENIZER, RECIPE, 32, [0]).batches(start, 70, np.array(rows), parallel))

    whole = batches(0)
    assert {name: (a.shape[1], a.dtype) for name, a in whole[0].items()} == RECIPE.shapes()
    assert_same(batches(61), whole[61:])
    assert_same(batches(0, parallel=True), whole)
    for rows in (range(16, 32), range(4, 8), [1, 2, 30]):
        assert_same(
            batches(60, rows), [{name: array[list(rows)] for name, array in batch.items()} for batch in whole[60:]]
        )


def test_a_host_builds_only_its_lanes_and_only_from_where_it_resumes(parts, monkeypatch):
    source, built = Pipeline(parts, TOKENIZER, RECIPE, 32, [0]), []
    monkeypatch.setattr(source, "window", lambda index, window=source.window: built.append(index) or window(index))
    next(source.batches(900_000, 1_000_000, np.arange(8, 16), parallel=False))
    assert built == [900_000 // 64 * 4 + 1]


def test_an_epoch_covers_the_text_but_not_the_hold_out_and_the_next_has_new_masks(parts):
    source = Pipeline(parts, TOKENIZER, RowRecipe(256, Masking(), "documents", pack=False, next_sentence=False), 8, [0])
    steps = round(1 / source.per_row.epochs / 8)
    masks = collections.defaultdict(list)
    for batch in source.batches(0, 2 * steps, np.arange(8), parallel=False):
        for ids, positions in zip(unmasked(batch), batch["masked_positions"], strict=True):
            masks[tuple(ids[1:20])].append(tuple(positions))
    held_out = parts.read([part] for part in parts.held_out)
    starts = [held_out.sentences[first] for first, _ in held_out.documents]
    assert not masks.keys() & {tuple(held_out.tokens[start : start + 19]) for start in starts}
    assert len(masks) > 0.97 * (3000 - len(starts))
    assert np.mean([len(seen) == 2 for seen in masks.values()]) > 0.6
    assert all(len(set(seen)) == len(seen) for seen in masks.values())


def test_packing_fills_rows_and_turning_it_off_gives_one_example_a_row(parts):
    packed, plain = (Pipeline(parts, TOKENIZER, RowRecipe(128, Masking(), pack=pack), 8, [0]) for pack in (True, False))
    assert (packed.window(0)["example_ids"] > 0).mean() > 0.9 > (plain.window(0)["example_ids"] > 0).mean()
    assert plain.window(0)["example_ids"].max(1).tolist() == [1] * 256
    assert packed.window(5)["next_sentence_weights"].sum() / 256 == pytest.approx(packed.per_row.examples, rel=0.1)


def test_rows_filled_a_few_at_a_time_hold_the_same_examples(parts, monkeypatch):
    def window(at_a_time):
        monkeypatch.setattr("bertjax.data.sampling.recipe._TOKENS_AT_A_TIME", at_a_time)
        rows = Pipeline(parts, TOKENIZER, RECIPE, 8, [0]).window(0)
        counts = {"input_ids": unmasked(rows), "masked": rows["masked_weights"].sum(1)}
        return {name: array for name, array in rows.items() if "masked" not in name} | counts

    np.testing.assert_equal(window(7 * 64), window(1 << 20))


def test_weights_set_each_sources_share(tmp_path):
    for word, count in (("ban", 4000), ("bel", 1000)):
        (tmp_path / word).write_text((f"{word} {word} {word} {word}\n" * 10 + "\n") * count)
    parts = Parts(support.open_streams(f"{tmp_path}/ban,{tmp_path}/bel", tmp_path / "store"), 0.01)
    for weights, expected in [((), 0.2), ((1, 3), 0.75)]:
        source = Pipeline(parts, TOKENIZER, RECIPE, 8, [0], weights)
        counts = np.bincount(np.concatenate([unmasked(source.window(index)).ravel() for index in range(8)]))
        assert counts[10] / (counts[9] + counts[10]) == pytest.approx(expected, abs=0.05)


def test_every_recipe_is_scored_on_the_same_masks(parts):
    other = dataclasses.replace(RECIPE, masking=Masking(0.4, 1, 0, 0, True), pack=False, short_seq_prob=0)
    assert_same(*([evaluation_rows(parts, TOKENIZER, recipe, 128, 100)] for recipe in (RECIPE, other)))


@pytest.mark.parametrize("kind", examples.KINDS)
def test_another_tokenizer_gets_its_own_template_and_whole_words(tmp_path, kind):
    parts = support.open_parts(tmp_path, support.as_lines(support.documents(200)), tokenizer=TOY)
    recipe = RowRecipe(64, Masking(whole_word=True), kind)
    source = Pipeline(parts, TOY, recipe, 8, [0])
    rows = source.window(0)
    ids, is_real = unmasked(rows), rows["example_ids"] > 0
    assert is_real.mean() == pytest.approx(source.per_row.fill, abs=0.02)
    assert ((ids == PAD) == ~is_real).all() and not rows["token_type_ids"].any()
    assert ((ids == START) == (is_real & (rows["position_ids"] == 0))).all()
    ends_per_example = (ids == END).sum() / (ids == START).sum()
    assert {"pairs": ends_per_example == 3, "documents": ends_per_example == 1}.get(kind, ends_per_example > 1)

    chosen = np.zeros(ids.shape, bool)
    row, slot = np.nonzero(rows["masked_weights"])
    chosen[row, rows["masked_positions"][row, slot]] = True
    goes_on = ~TOY.starts_word[ids[:, 1:]] & ~TOY.is_special[ids[:, :-1]]
    assert (chosen[:, 1:] == chosen[:, :-1])[goes_on].all() and chosen[:, 1:][goes_on].any()
    assert not TOY.is_special[ids[chosen]].any()
    assert (unmasked(evaluation_rows(parts, TOY, recipe, 64, 10))[:, 0] == START).all()


@pytest.mark.parametrize("parallel", [False, True])
def test_a_store_that_is_deleted_in_mid_run_fails_alike_with_and_without_threads(tmp_path, parallel):
    source = Pipeline(support.open_parts(tmp_path, support.as_lines(support.documents())), TOKENIZER, RECIPE, 8, [0])
    for shard in tmp_path.glob("store/*/*.tokens"):
        shard.unlink()
    with pytest.raises(UserError, match="00000-00000.tokens has been deleted"):
        next(source.batches(0, 10, np.arange(8), parallel))
