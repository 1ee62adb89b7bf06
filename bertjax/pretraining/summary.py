"""The corpus report: what was read, what the run will make of it, and what looks wrong."""

import collections
import itertools
import logging
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from bertjax.data.corpus import indexes, layouts, shards
from bertjax.data.corpus.layouts import LAYOUTS
from bertjax.data.corpus.stored_tokens import SourceTokens
from bertjax.data.sampling.examples import Documents
from bertjax.data.sampling.parts import Parts
from bertjax.data.sampling.pipeline import SourceUse
from bertjax.errors import UserError
from bertjax.system import files
from bertjax.text import scripts
from bertjax.text.tokenizer import Tokenizer
from bertjax.text.wordpiece.learner import MANY_STRIPPED

_COUNTS = ("documents", "sentences", "tokens", "words", "unknown", "sampled_words", "stripped_words")
_MANY_UNKNOWN = 0.01
_FEW_TRUE_PAIRS = 0.2
_FEW_SENTENCES_A_DOCUMENT = 1.2
_MANY_EPOCHS = 50  # The paper makes 40.
_UNIGRAM_PARTS = 1024  # At most about this many are read to count the pieces.
_OPENING_TOKENS = 80
_SCRIPT_SAMPLES, _SCRIPT_SAMPLE_TOKENS = 16, 256
_MOSTLY_UNSPACED = 0.3  # Of the letters.
_HELD_OUT_SAMPLES = 6
_SAMPLE_LENGTHS = range(8, 41)
_BY_BLANK_LINES = {"sentences", "paragraphs", "wrapped"}
_LONG_DOCUMENT = 100  # Sentences.
_SHORT_DOCUMENT = 1.2
_MANY_REPEATED = 0.05
_FEWEST_REPEATED = 5  # Different sentences of the sketch. One line of boilerplate is no overlap.

log = logging.getLogger(__name__)


def summarize(
    parts: Parts,
    scored_text: Documents,
    tokenizer: Tokenizer,
    phases: Sequence[Sequence[SourceUse]],
    true_pair_share: float | None,
    index_folders: Sequence[files.Path] = (),
    masks_whole_words: bool = False,
) -> dict[str, Any]:
    """Returns the corpus report. Every host must call this.

    `phases` has what each phase takes from each source. A run without the next-sentence loss has no `true_pair_share`.
    """
    trained_tokens = sum(use.tokens for uses in phases for use in uses)
    sources = []
    remarks = []
    warnings = about_repeats(parts.sources)
    if parts.held_out and not len(scored_text.tokens):
        warnings.append(
            "All the held-out text is in the training text too, so the run is not evaluated. Remove the repeats, or "
            "set data.held_out=0."
        )
    for number, tokens in enumerate(parts.sources):
        uses = [uses_in_phase[number] for uses_in_phase in phases]
        source = _source(tokens, tokenizer)
        source["share"] = sum(use.tokens for use in uses) / trained_tokens
        source["epochs"] = sum(use.epochs for use in uses)
        source["truncated"] = uses[0].truncated
        sources.append(source)
        remarks += about_whole_files(tokens)
        warnings += about_layout(tokens)
        warnings += _about_vocabulary(source, tokenizer)
        warnings += _about_epochs(source, len(parts.sources))
        if masks_whole_words:
            warnings += _about_whole_words(tokens, tokenizer)
    totals = {name: sum(source[name] for source in sources) for name in _COUNTS}
    # The corpus's epochs are its sources', weighted by their sizes.
    phase_epochs = [float(np.average([use.epochs for use in uses], weights=parts.training_counts)) for uses in phases]
    return {
        "documents": totals["documents"],
        "sentences": totals["sentences"],
        "tokens": totals["tokens"],
        "pieces_per_word": totals["tokens"] / max(totals["words"], 1),
        "unknown_rate": totals["unknown"] / totals["tokens"],
        "true_pair_share": true_pair_share,
        "epochs": sum(phase_epochs),
        "phase_epochs": phase_epochs,
        "held_out_tokens": len(scored_text.tokens),
        "held_out_repeated_tokens": len(parts.held_out_text.tokens) - len(scored_text.tokens),
        "unigram_loss": _unigram_loss(parts, scored_text.tokens, len(tokenizer), index_folders),
        "held_out_samples": _sample_sentences(scored_text),
        "sources": sources,
        "remarks": remarks,
        "warnings": warnings,
    }


def announce(summary: dict[str, Any]) -> None:
    for source in summary["sources"]:
        read_as = "; ".join(
            f"{LAYOUTS.get(name, name)} [{name} x {count}]" for name, count in source["layouts"].items()
        )
        use = f"{source['share']:.1%} of the tokens trained on, in {source['epochs']:,.2f} epochs"
        if source["truncated"]:
            use += f"; truncating pairs drops {source['truncated']:.0%} of an epoch, other tokens each time"
        log.info(f"Corpus {source['name']}: {source['documents']:,} documents, {source['tokens']:,} tokens")
        log.info(f"  layout: {read_as}\n  sample: {source['sample']}\n  use: {use}")

    facts = [
        f"{summary['documents']:,} documents",
        f"{summary['sentences']:,} sentences ({summary['sentences'] / summary['documents']:.1f} a document)",
        f"{summary['tokens']:,} tokens",
        f"{summary['pieces_per_word']:.2f} pieces a word",
        f"{summary['unknown_rate']:.2%} unknown",
    ]
    if summary["true_pair_share"] is not None:
        facts.append(f"{summary['true_pair_share']:.1%} true next-sentence pairs")
    epochs = f"The run makes {summary['epochs']:,.2f} epochs"
    if len(summary["phase_epochs"]) > 1:
        by_phase = " + ".join(f"{count:,.2f}" for count in summary["phase_epochs"])
        epochs += f" ({by_phase}: each phase starts its own)"
    log.info(f"In all: {', '.join(facts)}. {epochs}.")
    if summary["held_out_tokens"]:
        log.info(
            f"Held out: {summary['held_out_tokens']:,} tokens, with a unigram loss of {summary['unigram_loss']:.2f}."
        )
    if repeated := summary["held_out_repeated_tokens"]:
        log.info(f"{repeated:,} more held-out tokens are not scored, since the training text has the same passages.")
    for remark in summary["remarks"]:
        log.info("%s", remark)
    for warning in summary["warnings"]:
        log.warning("%s", warning)


def check_pairs(summary: dict[str, Any], parts: Parts, insists: bool) -> None:
    """Refuses next-sentence training that has no true pairs, and warns of one that has few.

    With few, texts of one sentence are refused too, unless the user `insists`: asked for that loss, or has begun.
    """
    share = summary["true_pair_share"]
    if share is None or share >= _FEW_TRUE_PAIRS:
        return
    without_pairs = "To train on masked words alone, set next_sentence=False and data.examples=documents."
    way_out = f"{for_more_pairs(parts.sources)} {without_pairs}".lstrip()
    if not share:
        raise UserError(f"No true next-sentence pair can be made: no document has two sentences that fit. {way_out}")
    problem = f"Only {share:.0%} of the pairs are true next sentences"
    has_single_sentences = summary["sentences"] < _FEW_SENTENCES_A_DOCUMENT * summary["documents"]
    if has_single_sentences and not insists:
        raise UserError(
            f"{problem}, since most documents are one sentence, so the model would learn to always answer no. "
            f"{way_out} To train on these pairs all the same, set next_sentence=True."
        )
    log.warning(f"{problem}. {way_out}")


class _Counts(NamedTuple):
    files: int
    documents: int
    sentences: int


def about_whole_files(tokens: SourceTokens) -> list[str]:
    """Returns a remark on files without document breaks. Nothing is wrong with one that is a book."""
    counts = _counts_by_blank_lines(tokens)
    if counts and counts.documents <= counts.files and counts.sentences > _LONG_DOCUMENT * counts.documents:
        return [
            f"{tokens.name} has no document breaks, so each file is one document. That suits a book. Otherwise put a "
            "blank line between documents, or set data.layout=documents if each line is one."
        ]
    return []


def about_layout(tokens: SourceTokens) -> list[str]:
    counts = _counts_by_blank_lines(tokens)
    if counts and counts.documents > counts.files and counts.sentences < _SHORT_DOCUMENT * counts.documents:
        return [
            f"{tokens.name} has a document break after almost every sentence. If its blank lines do not separate "
            "documents, set data.layout=book."
        ]
    return []


def for_more_pairs(sources: Sequence[SourceTokens]) -> str:
    """How a corpus of very short documents may have been meant. Empty if no other layout could make them longer."""
    used = _files_by_layout(sources).keys()
    if used & _BY_BLANK_LINES:
        return "If blank lines separate sentences or paragraphs rather than documents, set data.layout=book."
    if used & {"documents", *layouts.OF_RECORDS}:
        return "If each line or record carries on the text of the one before it, set data.layout=book."
    return ""


def about_repeats(sources: Sequence[SourceTokens]) -> list[str]:
    """Stores that earlier releases wrote have no sketch, and get no warning."""
    sketches = [source.manifest.get("sketch", {}) for source in sources]
    counts = shards.merged_sketches(sketches)
    repeated = {sentence: count for sentence, count in counts.items() if count > 1}
    if len(repeated) < _FEWEST_REPEATED:
        return []
    share = sum(repeated.values()) / sum(counts.values())
    if share < _MANY_REPEATED:
        return []
    names = [source.name for source, sketch in zip(sources, sketches, strict=True) if repeated.keys() & sketch]
    return [
        f"About {share:.0%} of the corpus's sentences are in it more than once ({', '.join(names)}), so the model "
        "sees those more often than the rest. Unless you want that, run `bertjax clean` on it first."
    ]


def _source(tokens: SourceTokens, tokenizer: Tokenizer) -> dict[str, Any]:
    shards = tokens.manifest["shards"]
    layouts: collections.Counter[str] = collections.Counter()
    for shard in shards:
        layouts.update(shard["layouts"])
    counts = {name: sum(shard[name] for shard in shards) for name in _COUNTS}
    return {"name": tokens.name, "layouts": dict(layouts), "sample": _opening(tokens, tokenizer), **counts}


def _opening(tokens: SourceTokens, tokenizer: Tokenizer) -> str:
    """How a source begins, with a bar between sentences."""
    markers = shards.markers(tokens.dtype)
    sentences: list[list[int]] = []
    for value in tokens.read(0, _OPENING_TOKENS).tolist():
        if value in markers:
            sentences.append([])
        else:
            sentences[-1].append(value)
    return " | ".join(tokenizer.decode(ids).strip() for ids in sentences).strip()


def _sample_sentences(text: Documents) -> list[list[int]]:
    """The ids of a few sentences of a readable length, from all over the text."""
    readable = [
        (start, end) for start, end in itertools.pairwise(text.sentences.tolist()) if end - start in _SAMPLE_LENGTHS
    ]
    stride = len(readable) // _HELD_OUT_SAMPLES + 1
    return [text.tokens[start:end].tolist() for start, end in readable[::stride]]


def _about_vocabulary(source: dict[str, Any], tokenizer: Tokenizer) -> list[str]:
    name = source["name"]
    warnings = []
    if (rate := source["unknown"] / source["tokens"]) > _MANY_UNKNOWN:
        warnings.append(
            f"{rate:.1%} of the tokens of {name} are {tokenizer.pieces[tokenizer.unk_id]}. Choose another data.vocab, "
            "or leave that empty to learn one, and check data.lowercase."
        )
    if (rate := source["stripped_words"] / max(source["sampled_words"], 1)) > MANY_STRIPPED:
        warnings.append(
            f"Accent stripping changes {rate:.0%} of the words of {name}, and may merge different ones. Set "
            "data.strip_accents=False, with a vocabulary that was learned so."
        )
    return warnings


def _about_epochs(source: dict[str, Any], source_count: int) -> list[str]:
    if source["epochs"] <= _MANY_EPOCHS:
        return []
    way_out = "Add text, or lower steps."
    if source_count > 1:
        way_out = "Add text, lower steps, or give it a smaller share in data.weights."
    return [
        f"The run reads {source['name']} {source['epochs']:,.0f} times, and the model may learn it by heart. {way_out}"
    ]


def _about_whole_words(tokens: SourceTokens, tokenizer: Tokenizer) -> list[str]:
    starts = np.linspace(0, len(tokens), _SCRIPT_SAMPLES, endpoint=False, dtype=int).tolist()
    stored = np.concatenate([tokens.read(start, start + _SCRIPT_SAMPLE_TOKENS) for start in starts])
    ids = stored[stored < len(tokenizer)]  # Without the markers.
    if scripts.unspaced_share(tokenizer.decode(ids[~tokenizer.is_special[ids]].tolist())) < _MOSTLY_UNSPACED:
        return []
    return [
        f"masking.whole_word does little for {tokens.name}: in a script without spaces, such as Chinese, each piece "
        "counts as a word, even where the text has spaces. To hide neighbouring pieces together, set masking.ngram=3."
    ]


def _unigram_loss(
    parts: Parts, scored: np.ndarray, vocab_size: int, index_folders: Sequence[files.Path]
) -> float | None:
    """What a model that knows only how frequent each piece is scores on the held-out tokens, if there are any."""
    if not len(scored):
        return None
    stride = sum(parts.training_counts) // _UNIGRAM_PARTS + 1

    def count_pieces(source: int) -> list[int]:
        ordinals = range(0, parts.training_counts[source], stride)
        text = parts.read([parts.training_part(source, ordinal)] for ordinal in ordinals)
        return np.bincount(text.tokens, minlength=vocab_size).tolist()

    sources = range(len(parts.sources))
    index = indexes.StoreIndex(
        kind="pieces-v1",
        identity=[[parts.identity(source) for source in sources], stride, vocab_size],
        activity="Counting pieces",
        entries=len(sources),
        compute=count_pieces,
        is_remote=parts.is_remote,
    )
    # The half is so that a piece that is never seen still has a finite loss.
    counts = index.open(index_folders).reshape(len(sources), vocab_size).sum(axis=0) + 0.5
    return float(-np.log(counts[scored] / counts.sum()).mean())


def _counts_by_blank_lines(tokens: SourceTokens) -> _Counts | None:
    """Returns a source's counts, or None if it marks its documents otherwise than by blank lines."""
    files_by_layout = _files_by_layout([tokens])
    if not files_by_layout.keys() <= _BY_BLANK_LINES | {"book"}:
        return None
    shards = tokens.manifest["shards"]
    documents, sentences = (sum(shard[name] for shard in shards) for name in ("documents", "sentences"))
    return _Counts(files_by_layout.total(), documents, sentences)


def _files_by_layout(sources: Sequence[SourceTokens]) -> collections.Counter[str]:
    counts: collections.Counter[str] = collections.Counter()
    for source in sources:
        for shard in source.manifest["shards"]:
            counts.update(shard["layouts"])
    return counts
