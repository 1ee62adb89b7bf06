"""How much of a corpus one reported epoch leaves unseen, and how much it repeats.

    python benchmarks/coverage.py --corpus DATA/wikipedia --batch-size 256 --examples pairs

Every token of the store gets an id of its own, and the ids that reach the batches are counted. The batches are those
that `train` builds, without their masks, for the number of steps that the corpus report calls an epoch. The last line
is a JSON object. These are shares of the tokens that are not held out:

    unseen          those that never came
    repeated        those that came more often than there were epochs, leaving out the random second spans of pairs
    random_spans    how many tokens those spans held

`sources` gives each source's share of all the text in the batches, and `reported_sources` what the report says.
"""

import argparse
import bisect
import dataclasses
import json
import tempfile

import numpy as np

from bertjax.data.corpus import shards, sources, store
from bertjax.data.corpus.stored_tokens import SourceTokens
from bertjax.data.sampling import examples
from bertjax.data.sampling.packing import Rows
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.pipeline import Pipeline
from bertjax.data.sampling.recipe import RowRecipe
from bertjax.errors import UserError
from bertjax.interop import loader
from bertjax.system import files

WIDE = np.dtype("<u4")


@dataclasses.dataclass(frozen=True)
class NumberedTokens(SourceTokens):
    """A source in which each token is replaced by `first_id` plus its position. The markers stay."""

    first_id: int

    @property
    def dtype(self) -> np.dtype:  # type: ignore[override]
        return WIDE

    def read(self, start: int, stop: int) -> np.ndarray:
        real = SourceTokens(self.name, self.manifest, self.shards, self.starts).read(start, stop)
        numbered = np.arange(self.first_id + start, self.first_id + start + len(real), dtype=WIDE)
        for marker, wide_marker in zip(shards.markers(real.dtype), shards.markers(WIDE), strict=True):
            numbered[real == marker] = wide_marker
        return numbered


def in_random_span(batch: Rows, kind: str, first_id: int) -> np.ndarray:
    """For each place of a batch, whether it is in a second span that was drawn from elsewhere."""
    ids, example_ids = batch["input_ids"], batch["example_ids"]
    result = np.zeros(ids.shape, bool)
    if kind not in examples.LABELLED_KINDS:
        return result
    for row, index in zip(*np.nonzero(batch["next_sentence_labels"]), strict=True):
        text = np.flatnonzero((example_ids[row] == index + 1) & (ids[row] >= first_id))
        a, b = np.split(text, np.flatnonzero(np.diff(text) > 1) + 1)  # Special tokens stand between them.
        # A swapped pair has the same label. Its second span ends just before its first, but for what was truncated.
        gap = ids[row, a[0]] - ids[row, b[-1]]
        is_swapped = kind == "order" and 0 < gap <= 2 * shards.MAX_SENTENCE_TOKENS
        result[row, b] = not is_swapped
    return result


def measure(flags: argparse.Namespace, folder: files.Path) -> dict[str, object]:
    tokenizer = loader.load_tokenizer(flags.vocab)
    opened = sources.open_sources(flags.corpus, sources.Reading())
    first_ids = [len(tokenizer)]  # Of each source, and at the end the number of ids. Lower ids are special tokens.
    numbered = []
    for source, fingerprint in zip(opened, store.fingerprints(folder, opened), strict=True):
        tokens = store.ensure(folder, source, fingerprint, tokenizer)
        numbered.append(NumberedTokens(tokens.name, tokens.manifest, tokens.shards, tokens.starts, first_ids[-1]))
        first_ids.append(first_ids[-1] + len(tokens))
    if first_ids[-1] > np.iinfo(np.int32).max:
        raise UserError("The corpus has more tokens than a batch has ids for. Measure on a part of it.")

    parts = Parts(numbered, flags.held_out)
    is_training = np.zeros(first_ids[-1], bool)
    for tokens in numbered:
        stored = tokens.read(0, len(tokens))
        is_training[stored[stored < first_ids[-1]]] = True
    is_training[parts.held_out_text.tokens] = False

    recipe = RowRecipe(flags.length, None, flags.examples, pack=not flags.unpacked)
    pipeline = Pipeline(parts, tokenizer, recipe, flags.batch_size, (flags.seed, 1), flags.weights)

    def reported_epochs(steps: int) -> float:
        return float(np.average([use.epochs for use in pipeline.use(steps)], weights=parts.training_counts))

    steps = bisect.bisect_left(range(1 << 32), flags.epochs, key=reported_epochs)
    if steps > 1 and flags.epochs - reported_epochs(steps - 1) < reported_epochs(steps) - flags.epochs:
        steps -= 1  # An epoch seldom ends with a step, so take the nearest.

    in_turn, at_random = np.zeros((2, first_ids[-1]), np.int32)  # How often each id came.
    for batch in pipeline.batches(0, steps, np.arange(flags.batch_size), parallel=False):
        ids = batch["input_ids"]
        is_random = in_random_span(batch, flags.examples, first_ids[0])
        np.add.at(in_turn, ids[(ids >= first_ids[0]) & ~is_random], np.int32(1))
        np.add.at(at_random, ids[is_random], np.int32(1))

    seen = in_turn + at_random
    reported_tokens = np.array([use.tokens for use in pipeline.use(steps)])
    return {
        "unseen": float(np.mean(seen[is_training] == 0)),
        "repeated": float(np.mean(in_turn[is_training] > flags.epochs)),
        "random_spans": float(at_random.sum() / is_training.sum()),
        "held_out_seen": int(np.count_nonzero(seen[~is_training])),
        "sources": (np.add.reduceat(seen, first_ids[:-1]) / seen.sum()).tolist(),
        "reported_sources": (reported_tokens / reported_tokens.sum()).tolist(),
        "tokens": int(is_training.sum()),
        "steps": steps,
        "epochs": reported_epochs(steps),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--corpus", required=True, help="as data.corpus: one source, or several with commas")
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--examples", choices=examples.KINDS, default="pairs")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--weights", type=float, nargs="+", default=(), help="as data.weights")
    parser.add_argument("--unpacked", action="store_true", help="as data.pack=False")
    parser.add_argument("--held-out", type=float, default=0.01)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vocab", default="google-bert/bert-base-uncased")
    parser.add_argument("--store", help="a token store to use or fill; by default a temporary one")
    flags = parser.parse_args()
    if min(flags.batch_size, flags.epochs) < 1:
        parser.error("--batch-size and --epochs must be at least 1.")
    if flags.weights and len(flags.weights) != len(sources.names(flags.corpus)):
        parser.error("--weights needs a number for each source.")
    with tempfile.TemporaryDirectory() as temporary:
        try:
            print(json.dumps(measure(flags, files.path(flags.store or temporary))))
        except UserError as error:
            parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
