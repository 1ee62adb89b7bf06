"""Chooses how `vocab --replace` starts a new piece, and how continue.py then trains, by short runs on German.

    python benchmarks/new_rows.py --data DATA --output runs/new-rows [TRIAL ...]

A trial is a start and any keys, as in `mean,learning_rate=1e-3`. All trials have one vocabulary, so their held-out
losses compare. That text is of the training novels: new_language.py reports on other text.
"""

import argparse
import logging
import pathlib
import time

import jax
import numpy as np
import scipy

import bertjax
from bertjax import config
from bertjax.data.corpus import sources
from bertjax.interop import loader, publish, replace_vocab
from bertjax.system import files, process
from bertjax.text.tokenizer_kind import Casing
from bertjax.training import metrics

BERT_TINY = "google/bert_uncased_L-2_H-128_A-2"
PIECES = 8192
STARTS = ("similar", "mean", "both", "random")
KEYS = {"steps": 300, "batch_size": 32, "phases.1.length": 128, "phases.1.batch_scale": 1.0, "eval_every": 0}
DROPOUT = "model.hidden_dropout_prob=0.1,model.attention_probs_dropout_prob=0.1"
CHANGES = ("optimizer.name=adamw", "learning_rate=1e-2", "decay=stable,cooldown=0.5,warmup=0.02", DROPOUT)
TRIALS = [*STARTS, *(f"similar,{change}" for change in (*CHANGES, f"{DROPOUT},learning_rate=1e-3"))]


def write_starts(corpus: pathlib.Path, output: pathlib.Path, wanted: set[str]) -> None:
    """Writes BERT-Tiny with a German vocabulary, once for each way to start the pieces that it did not have."""
    bundle, sentences = loader.load(BERT_TINY), list(sources.sample_text(str(corpus)))
    tokenizer = replace_vocab.learn_for(bundle, sentences, PIECES, Casing())
    mean = replace_vocab.mean_of_old_pieces(bundle, tokenizer)
    only_shared = scipy.sparse.diags_array(replace_vocab.is_shared(bundle, tokenizer).astype(np.float32))
    similar = replace_vocab.mix_of_similar_pieces(bundle, tokenizer, sentences)
    mixes = {"similar": similar, "mean": mean, "both": (similar + mean) / 2, "random": only_shared @ mean}
    for name in wanted:
        publish.write(replace_vocab.transplant(bundle, tokenizer, mixes[name]), output / name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("trials", nargs="*", metavar="TRIAL", default=TRIALS)
    parser.add_argument("--data", type=pathlib.Path, required=True)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("runs/new-rows"))
    parser.add_argument("--precision", default="auto")
    flags = parser.parse_args()
    process.keep_freed_memory()
    jax.config.update("jax_compilation_cache_dir", str(flags.output / "compiled"))
    logging.getLogger("bertjax").setLevel(logging.ERROR)
    corpus = flags.data / "german/novels"
    if missing := {name for name in STARTS if not (flags.output / name).exists()}:
        write_starts(corpus, flags.output, missing)

    for trial in flags.trials:
        start, *own = trial.split(",")
        keys = KEYS | {"init": flags.output / start, "data.corpus": corpus, "data.store": flags.output / "store"}
        keys |= {"precision": flags.precision, "data.eval_rows": 256} | dict(key.split("=") for key in own)
        workdir, began = flags.output / "runs" / trial, time.process_time()
        bertjax.fit(config.load("configs/continue.py", {key: str(value) for key, value in keys.items()}), workdir)
        first, *_, last = (
            line for line in metrics.read(files.path(workdir / metrics.METRICS)) if line["split"] == "eval"
        )
        losses = f"{first['masked_lm_loss']:.2f} at step 0, {last['masked_lm_loss']:.3f} at the end"
        print(f"{trial}: {losses}, {time.process_time() - began:.0f} CPU-seconds", flush=True)


if __name__ == "__main__":
    main()
