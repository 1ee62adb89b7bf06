"""Trains an embedder with sentence-transformers' own trainer, for `search.py` to compare with.

It reads JSON lines with `query` and `positive`, and writes WORKDIR/model. The optimizer, the schedule
and the allocator setting are those of `bertjax finetune`.
"""

import argparse
import json
import pathlib
import sys
from typing import Any

from bertjax.system import process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--init", required=True)
    parser.add_argument("--train", type=pathlib.Path, required=True)
    parser.add_argument("--workdir", type=pathlib.Path, required=True)
    parser.add_argument("--batch_size", type=int, required=True)
    parser.add_argument("--max_length", type=int, required=True)
    parser.add_argument("--learning_rate", type=float, default=2e-5)
    parser.add_argument("--epochs", type=float, default=1)
    parser.add_argument("--steps", type=int, default=-1)
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    process.keep_freed_memory()  # Before PyTorch starts its threads.

    import datasets
    import sentence_transformers as st
    import transformers
    from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss

    class Progress(transformers.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
            print(f"\nstep {state.global_step}/{state.max_steps}", file=sys.stderr, flush=True)

    model = st.SentenceTransformer(flags.init, device="cpu")
    model.max_seq_length = flags.max_length
    pairs = datasets.Dataset.from_list([json.loads(line) for line in flags.train.read_text().splitlines()])
    arguments = st.SentenceTransformerTrainingArguments(
        output_dir=str(flags.workdir),
        per_device_train_batch_size=flags.batch_size,
        num_train_epochs=flags.epochs,
        max_steps=flags.steps,
        learning_rate=flags.learning_rate,
        warmup_steps=0.1,
        weight_decay=0.01,
        adam_epsilon=1e-6,
        seed=flags.seed,
        batch_sampler="no_duplicates",  # Its way of keeping a repeated text from being its own negative.
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
    )
    loss = MultipleNegativesRankingLoss(model)
    st.SentenceTransformerTrainer(model, arguments, pairs, loss=loss, callbacks=[Progress()]).train()
    model.save(str(flags.workdir / "model"), create_model_card=False)


if __name__ == "__main__":
    main()
