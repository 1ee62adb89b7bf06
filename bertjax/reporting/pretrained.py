"""A pre-training run's part of the page: its corpus, and what its model makes of a few held-out sentences."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

import numpy as np

from bertjax.errors import UserError
from bertjax.inference.model import Model
from bertjax.reporting import charts
from bertjax.reporting.runs import Run
from bertjax.system import markup
from bertjax.system.markup import Html, tag
from bertjax.text.examples import Example, lay_out

_HEADS_SHOWN = 4
_GUESSES, _MAP_TOKENS = 5, 24


def section(run: Run) -> Iterator[Html]:
    corpus = run.optional("corpus.json")
    if not corpus:
        return
    figures = {
        "Sources": ", ".join(source["name"] for source in corpus["sources"]),
        "Documents": f"{corpus['documents']:,}",
        "Sentences": f"{corpus['sentences']:,}",
        "Tokens": f"{corpus['tokens']:,}",
        "Pieces a word": f"{corpus['pieces_per_word']:.2f}",
        "Unknown pieces": f"{corpus['unknown_rate']:.2%}",
    }
    if run.config.get("next_sentence") and corpus.get("true_pair_share") is not None:
        figures["True pairs"] = f"{corpus['true_pair_share']:.1%}"
    figures["Epochs"] = f"{corpus['epochs']:,.2f}"
    yield tag("h2", run.name)
    yield markup.table(figures, [figures.values()])
    yield from map(markup.warning, corpus["warnings"])
    if not corpus["held_out_samples"]:
        return
    try:
        model = run.model
    except UserError as error:
        yield markup.note(f"No guesses or attention maps: {error}")
        return
    limit = model.config.max_position_embeddings
    examples = [lay_out(model.tokenizer.template, ids, max_length=limit) for ids in corpus["held_out_samples"]]
    if "masked_lm" in model.parts:
        yield tag("h3", "Guesses for the marked pieces of held-out sentences")
        yield markup.table((), _guesses(model, examples))
    else:
        yield markup.note("This model has no masked-LM head, so it makes no guesses.")
    yield from _attention(model, dataclasses.replace(examples[0], input_ids=examples[0].input_ids[:_MAP_TOKENS]))


def _guesses(model: Model, examples: Sequence[Example]) -> Iterator[list[Html]]:
    """Yields a row for each sentence, with two pieces hidden. A left-to-right model guesses from the pieces before."""
    tokenizer, causal = model.tokenizer, model.config.causal
    hidden = np.array([_hidden_places(example) for example in examples])
    shown = []
    for example, places in zip(examples, hidden, strict=True):
        ids = [tokenizer.mask_id if at in places and not causal else id_ for at, id_ in enumerate(example.input_ids)]
        shown.append(dataclasses.replace(example, input_ids=ids))
    scores = model.network.masked_lm(shown, hidden - 1 if causal else hidden, _GUESSES)
    best = zip(scores.ids, scores.probabilities, strict=True)
    for example, places in zip(examples, hidden, strict=True):
        pieces = enumerate(tokenizer.tokens(example.input_ids))
        cells = [markup.join([tag("mark", piece) if at in places else piece for at, piece in pieces], " ")]
        for ids, chances in itertools.islice(best, len(places)):
            pairs = zip(tokenizer.tokens(ids), chances, strict=True)
            guesses = [markup.join([tag("code", piece), f"\N{NO-BREAK SPACE}{chance:.0%}"]) for piece, chance in pairs]
            cells.append(markup.join(guesses, " "))
        yield cells


def _attention(model: Model, example: Example) -> Iterator[Html]:
    yield tag("h3", "Attention")
    yield markup.note("Each row shows where its piece looks.")
    weights, pieces = model.network.attention_weights(example), model.tokenizer.tokens(example.input_ids)
    layers, heads = weights.shape[:2]
    for layer in sorted({0, layers // 2, layers - 1}):
        for head in range(min(heads, _HEADS_SHOWN)):
            title = f"Layer {layer + 1}, head {head + 1}"
            yield Html(charts.heat_map(title, weights[layer, head], pieces))


def _hidden_places(example: Example) -> list[int]:
    """A third and two thirds of the way along, and never before the text."""
    return [max(thirds * example.length // 3, example.first.start) for thirds in (1, 2)]
