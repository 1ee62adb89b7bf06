import bisect
import collections
import dataclasses
import hashlib

import numpy as np
import pytest
import support
from support import TOKENIZER
from support.sampling import NumberedSource, document_lengths
from support.toy_tokenizer import END, PAD, START, TOY

from bertjax.data.sampling import examples, pipeline, windows
from bertjax.data.sampling.masking import Masking
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.data.sampling.recipe import RowRecipe, evaluation_rows
from bertjax.errors import UserError
from bertjax.system import files

RECIPE = RowRecipe(64, Masking())


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    return support.open_parts(tmp_path_factory.mktemp("parts"), support.as_lines(support.documents(3000)))


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(windows, "_SMALLEST_WINDOW_TOKENS", 1 << 15)
    monkeypatch.setattr(pipeline, "_LOT_TOKENS", 1 << 15)


def first_rows(source, steps, batch_size=8):
    batches = list(source.batches(0, steps, np.arange(batch_size), parallel=False))
    return {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}


def steps_for(source, epochs):
    """The fewest that make this many epochs of every source."""
    return bisect.bisect_left(range(1 << 20), epochs, key=lambda steps: min(use.epochs for use in source.use(steps)))


def times_seen(rows, source, leave_out_random_spans=False):
    """For each token of a `NumberedSource`."""
    ids = rows["input_ids"]
    if leave_out_random_spans:
        is_random = np.take_along_axis(rows["next_sentence_labels"], rows["example_ids"] - 1, axis=1)
        ids = ids[(is_random & rows["token_type_ids"]) == 0]
    return np.bincount(ids.ravel(), minlength=source.stop_id)[source.first_id : source.stop_id]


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
    source = Pipeline(parts, TOKENIZER, RECIPE, 32, [0])

    def batches(start, rows=range(32), parallel=False, threads=None):
        return list(source.batches(start, 70, np.array(rows), parallel, threads))

    whole = batches(0)
    assert {name: (a.shape[1], a.dtype) for name, a in whole[0].items()} == RECIPE.shapes()
    source = Pipeline(parts, TOKENIZER, RECIPE, 32, [0])
    assert_same(batches(61), whole[61:])
    for threads in (1, 7):
        assert_same(batches(0, parallel=True, threads=threads), whole)
    for rows in (range(16, 32), range(4, 8), [1, 2, 30]):
        assert_same(
            batches(60, rows), [{name: array[list(rows)] for name, array in batch.items()} for batch in whole[60:]]
        )


def test_the_order_is_that_of_its_version(tmp_path):
    """If this fails, raise `feeds.ORDER_VERSION`; and `windows._COUNTS_VERSION` if a window may have other rows."""
    parts = Parts([NumberedSource.of([range(3, 9 + n % 50, 1 + n % 7) for n in range(400)])], 0.01)
    digest = hashlib.sha256()
    for kind in examples.KINDS:
        rows = first_rows(Pipeline(parts, TOKENIZER, RowRecipe(64, None, kind), 16, [0, 1]), 20, 16)
        digest.update(rows["input_ids"].astype("<i4").tobytes())
    assert digest.hexdigest()[:16] == "00f3195e647aa5e4"


def test_a_host_reads_only_its_lanes_and_only_from_where_it_resumes(parts, monkeypatch):
    source, read = Pipeline(parts, TOKENIZER, RECIPE, 32, [0]), []
    monkeypatch.setattr(
        windows.Windows, "read", lambda *given, real=windows.Windows.read: read.append(1) or real(*given)
    )
    list(source.batches(900_000, 900_001, np.arange(8, 16), parallel=False))
    assert len(read) == 1


@pytest.mark.parametrize("batch_size, pack", [(1, True), (24, False), (256, True)])
@pytest.mark.parametrize("kind", examples.KINDS)
def test_each_token_comes_once_an_epoch_even_where_the_text_changes(kind, batch_size, pack):
    text = NumberedSource.of(document_lengths(200) + document_lengths(2000, (1, 1), (3, 9)))
    parts = Parts([text], 0.01)
    source = Pipeline(parts, TOKENIZER, RowRecipe(128, None, kind, pack=pack), batch_size, [0])
    is_training = np.ones(text.stop_id - text.first_id, bool)
    is_training[parts.held_out_text.tokens - text.first_id] = False
    rows = first_rows(source, steps_for(source, 2), batch_size)
    assert (rows["example_ids"][:, 0] == 1).all() and not times_seen(rows, text)[~is_training].any()

    for epochs in (1, 2):
        just_before = {name: array[: (steps_for(source, epochs) - 1) * batch_size] for name, array in rows.items()}
        just_after = {name: array[: steps_for(source, epochs) * batch_size] for name, array in rows.items()}
        if kind != "order":  # Its labels do not tell a random span from a swapped one.
            assert times_seen(just_before, text, leave_out_random_spans=True).max() == epochs
        (use,) = source.use(steps_for(source, epochs))
        assert np.mean(times_seen(just_after, text)[is_training] == 0) <= use.truncated * 1.1
        if kind not in examples.PAIR_KINDS:
            assert times_seen(just_after, text)[is_training].min() == epochs


@pytest.mark.parametrize("documents, batch_size", [(1, 1), (1, 256), (3, 7)])
def test_a_corpus_smaller_than_a_batch_comes_round_evenly(documents, batch_size):
    text = NumberedSource.of(document_lengths(documents, (4, 6)))
    source = Pipeline(Parts([text], 0), TOKENIZER, RowRecipe(32, None, "documents"), batch_size, [0])
    seen = times_seen(first_rows(source, 10, batch_size), text)
    (use,) = source.use(10)
    assert int(use.epochs) <= seen.min() and seen.max() <= int(use.epochs) + 1


def test_the_first_steps_of_one_lane_draw_on_the_whole_corpus():
    text = NumberedSource.of(document_lengths(1000))
    source = Pipeline(Parts([text], 0), TOKENIZER, RowRecipe(64, None, "documents"), 8, [0])
    assert all(quarter.any() for quarter in np.array_split(times_seen(first_rows(source, 5), text), 4))


def test_the_next_epoch_has_other_pairs():
    source = Pipeline(Parts([NumberedSource.of(document_lengths(50))], 0), TOKENIZER, RowRecipe(128, None), 1, [0])
    ids = first_rows(source, steps_for(source, 3), 1)["input_ids"]
    assert len(np.unique(ids, axis=0)) > 0.95 * len(ids)


def test_an_epoch_covers_the_text_but_not_the_hold_out_and_the_next_has_new_masks(parts):
    source = Pipeline(parts, TOKENIZER, RowRecipe(256, Masking(), "documents", pack=False, next_sentence=False), 8, [0])
    steps = steps_for(source, 1)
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
    packed_rows, plain_rows = first_rows(packed, 32), first_rows(plain, 32)
    assert (packed_rows["example_ids"] > 0).mean() > 0.9 > (plain_rows["example_ids"] > 0).mean()
    assert plain_rows["example_ids"].max(1).tolist() == [1] * 256
    assert packed_rows["next_sentence_weights"].sum() / 256 == pytest.approx(packed.per_row.examples, rel=0.1)


def test_rows_built_a_few_at_a_time_are_the_same(parts, monkeypatch):
    source = Pipeline(parts, TOKENIZER, RECIPE, 8, [0])
    expected = first_rows(source, 20)
    monkeypatch.setattr(pipeline, "_LOT_TOKENS", 7 * 64)
    np.testing.assert_equal(first_rows(source, 20), expected)


def test_weights_set_each_sources_share(tmp_path):
    for word, count in (("ban", 4000), ("bel", 1000)):
        (tmp_path / word).write_text((f"{word} {word} {word} {word}\n" * 10 + "\n") * count)
    parts = Parts(support.open_streams(f"{tmp_path}/ban,{tmp_path}/bel", tmp_path / "store"), 0.01)
    for weights, expected in [((), 0.2), ((1, 3), 0.75)]:
        source = Pipeline(parts, TOKENIZER, RECIPE, 8, [0], weights)
        counts = np.bincount(unmasked(first_rows(source, 64)).ravel())
        assert counts[10] / (counts[9] + counts[10]) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize("share", [0.01, 0.1, 0.5])
@pytest.mark.parametrize("kind", ["pairs", "documents", "full_sentences"])
def test_short_documents_get_their_share_of_the_tokens_and_never_meet_the_other_source(kind, share):
    long = NumberedSource.of(document_lengths(200))
    short = NumberedSource.of(document_lengths(100, (1, 2), (3, 15)), first_id=long.stop_id)
    source = Pipeline(Parts([long, short], 0), TOKENIZER, RowRecipe(128, None, kind), 32, [0], (1 - share, share))
    rows = first_rows(source, 100, 32)
    seen = [times_seen(rows, text).sum() for text in (long, short)]
    assert seen[1] / sum(seen) == pytest.approx(share, abs=0.005)
    for text, tokens, use in zip((long, short), seen, source.use(100), strict=True):
        assert use.tokens == pytest.approx(tokens, rel=0.05)
        in_turn = times_seen(rows, text, leave_out_random_spans=True).mean()
        assert use.epochs * (1 - use.truncated) == pytest.approx(in_turn, rel=0.05)
    is_short = rows["input_ids"] >= short.first_id
    is_long = (rows["input_ids"] >= long.first_id) & ~is_short
    assert not (is_short.any(axis=1) & is_long.any(axis=1)).any()


def test_without_weights_all_sources_finish_an_epoch_together():
    long = NumberedSource.of(document_lengths(200))
    short = NumberedSource.of(document_lengths(3000, (1, 1), (3, 9)), first_id=long.stop_id)
    source = Pipeline(Parts([long, short], 0), TOKENIZER, RowRecipe(128, None, "documents"), 16, [0])
    rows = first_rows(source, steps_for(source, 1), 16)
    for text in (long, short):
        assert np.mean(times_seen(rows, text) == 1) > 0.98


def test_a_source_without_weight_is_never_read_and_some_source_needs_one():
    first = NumberedSource.of(document_lengths(20))
    second = NumberedSource.of(document_lengths(20), first_id=first.stop_id)
    parts, recipe = Parts([first, second], 0), RowRecipe(64, None)
    source = Pipeline(parts, TOKENIZER, recipe, 8, [0], (0, 1e308))
    assert not times_seen(first_rows(source, 50), first).any() and source.use(50)[0].epochs == 0
    with pytest.raises(UserError, match="gives no weight to any source"):
        Pipeline(parts, TOKENIZER, recipe, 8, [0], (0, 0))


def test_rows_are_counted_once_for_all_seeds_and_batch_sizes(parts, tmp_path, monkeypatch):
    folders = [files.path(tmp_path / "index")]
    expected = first_rows(Pipeline(parts, TOKENIZER, RECIPE, 8, [0], index_folders=folders), 3)
    monkeypatch.setattr(windows.Windows, "_count", None)
    np.testing.assert_equal(first_rows(Pipeline(parts, TOKENIZER, RECIPE, 8, [0], index_folders=folders), 3), expected)
    Pipeline(parts, TOKENIZER, dataclasses.replace(RECIPE, masking=None), 64, [1], index_folders=folders)
    for change in ({"length": 65}, {"pack": False}, {"examples": "order"}, {"short_seq_prob": 0.2}):
        with pytest.raises(TypeError):
            Pipeline(parts, TOKENIZER, dataclasses.replace(RECIPE, **change), 8, [0], index_folders=folders)


def test_counts_that_do_not_match_the_text_are_not_trained_on(parts):
    source = Pipeline(parts, TOKENIZER, RECIPE, 8, [0])
    source._counts[0].rows[:] += 1
    with pytest.raises(UserError, match="Delete the folder 'index'"):
        first_rows(source, 1)


def test_held_out_pairs_for_sentence_order_are_swapped_neighbours():
    parts = Parts([NumberedSource.of(document_lengths(300, (5, 9), (3, 9)))], 0.5)
    rows = evaluation_rows(parts.held_out_text, TOKENIZER, RowRecipe(128, None, "order"), 128, 100)
    is_first = rows["example_ids"] == 1
    starts_b = (rows["token_type_ids"] * is_first).argmax(axis=1)
    distance = rows["input_ids"][np.arange(len(starts_b)), starts_b] - rows["input_ids"][:, 1]
    labels = rows["next_sentence_labels"][:, 0]
    assert np.mean(abs(distance) < 100) > 0.8 and 0.35 < labels.mean() < 0.7
    assert (((distance > 0) & (distance < 100)) == (labels == 0)).all()


def test_every_recipe_is_scored_on_the_same_masks(parts):
    other = dataclasses.replace(RECIPE, masking=Masking(0.4, 1, 0, 0, True), pack=False, short_seq_prob=0)
    assert_same(*([evaluation_rows(parts.held_out_text, TOKENIZER, recipe, 128, 100)] for recipe in (RECIPE, other)))


@pytest.mark.parametrize("kind", examples.KINDS)
def test_another_tokenizer_gets_its_own_template_and_whole_words(tmp_path, kind):
    parts = support.open_parts(tmp_path, support.as_lines(support.documents(200)), tokenizer=TOY)
    recipe = RowRecipe(64, Masking(whole_word=True), kind)
    source = Pipeline(parts, TOY, recipe, 8, [0])
    rows = first_rows(source, 64)
    ids, is_real = unmasked(rows), rows["example_ids"] > 0
    assert is_real.mean() == pytest.approx(source.per_row.fill, abs=0.02)
    assert ((ids == PAD) == ~is_real).all() and not rows["token_type_ids"].any()
    assert ((ids == START) == (is_real & (rows["position_ids"] == 0))).all()
    ends_per_example = (ids == END).sum() / (ids == START).sum()
    assert {"pairs": ends_per_example == 3, "order": ends_per_example == 3, "documents": ends_per_example == 1}.get(
        kind, ends_per_example > 1
    )

    chosen = np.zeros(ids.shape, bool)
    row, slot = np.nonzero(rows["masked_weights"])
    chosen[row, rows["masked_positions"][row, slot]] = True
    goes_on = ~TOY.starts_word[ids[:, 1:]] & ~TOY.is_special[ids[:, :-1]]
    assert (chosen[:, 1:] == chosen[:, :-1])[goes_on].all() and chosen[:, 1:][goes_on].any()
    assert not TOY.is_special[ids[chosen]].any()
    assert (unmasked(evaluation_rows(parts.held_out_text, TOY, recipe, 64, 10))[:, 0] == START).all()


@pytest.mark.parametrize("parallel", [False, True])
def test_a_store_that_is_deleted_in_mid_run_fails_alike_with_and_without_threads(tmp_path, parallel):
    source = Pipeline(support.open_parts(tmp_path, support.as_lines(support.documents())), TOKENIZER, RECIPE, 8, [0])
    for shard in tmp_path.glob("store/*/*.tokens"):
        shard.unlink()
    with pytest.raises(UserError, match="00000-00000.tokens has been deleted"):
        next(source.batches(0, 10, np.arange(8), parallel))
