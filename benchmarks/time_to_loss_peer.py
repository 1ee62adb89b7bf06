"""Pre-trains ModernBERT with transformers' own trainer, for `time_to_loss.py` to compare with.

The model's shape, the tokenizer, the batch, the masking rate, the schedule and the allocator setting are ours.
"""

import argparse
import itertools
import json
import pathlib
from typing import Any

from bertjax.system import process

LENGTH, ROWS = 128, 32


def make_optimizer(name: str, model: Any, rate: float) -> Any:
    import torch

    named = dict(model.named_parameters())
    matrices = (
        [values for key, values in named.items() if ".layers." in key and values.ndim == 2] if name == "muon" else []
    )
    others = [values for values in named.values() if all(values is not matrix for matrix in matrices)]
    groups = [
        {"params": [values for values in others if values.ndim > 1], "weight_decay": 0.01},
        {"params": [values for values in others if values.ndim == 1], "weight_decay": 0.0},
    ]
    adamw = torch.optim.AdamW(groups, rate, betas=(0.9, 0.98), eps=1e-6, fused=True)
    if matrices:  # The trainer takes one optimizer, so Muon steps after it, at its scheduled rate.
        muon = torch.optim.Muon(matrices, rate, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")

        def step_too(*_: Any) -> None:
            muon.param_groups[0]["lr"] = adamw.param_groups[0]["lr"]
            muon.step()

        adamw.register_step_post_hook(step_too)
    return adamw


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--corpus", type=pathlib.Path, required=True, help="JSON lines with `text`")
    parser.add_argument("--like", required=True, help="a model folder, for its config and tokenizer")
    parser.add_argument("--workdir", type=pathlib.Path, required=True)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--optimizer", choices=("adamw", "muon"), required=True)
    parser.add_argument("--rate", type=float, required=True)
    parser.add_argument("--precision", choices=("float32", "bfloat16"), required=True)
    parser.add_argument("--seed", type=int, required=True)
    flags = parser.parse_args()
    process.keep_freed_memory()  # Before PyTorch starts its threads.

    import torch
    import transformers

    transformers.set_seed(flags.seed)
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.like)
    texts = [json.loads(line)["text"] for line in flags.corpus.read_text().splitlines()]
    encoded = tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
    ids = torch.tensor(list(itertools.chain.from_iterable(one.ids for one in encoded)))
    spans = ids[: len(ids) - len(ids) % (LENGTH - 2)].view(-1, LENGTH - 2)
    first, last = (torch.full((len(spans), 1), special) for special in (tokenizer.cls_token_id, tokenizer.sep_token_id))

    config = transformers.AutoConfig.from_pretrained(flags.like, sparse_prediction=True)  # Logits only where masked.
    model = transformers.AutoModelForMaskedLM.from_config(config, attn_implementation="sdpa")
    arguments = transformers.TrainingArguments(
        output_dir=str(flags.workdir),
        per_device_train_batch_size=ROWS,
        max_steps=flags.steps,
        warmup_steps=0.05,
        lr_scheduler_type="warmup_stable_decay",
        lr_scheduler_kwargs={"num_decay_steps": round(0.4 * flags.steps), "decay_type": "1-sqrt"},
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        use_cpu=True,
        bf16=flags.precision == "bfloat16",
        seed=flags.seed,
    )
    transformers.Trainer(
        model,
        arguments,
        data_collator=transformers.DataCollatorForLanguageModeling(tokenizer, mlm_probability=0.3),
        train_dataset=list(torch.cat([first, spans, last], dim=1)),
        optimizers=(make_optimizer(flags.optimizer, model, flags.rate), None),
    ).train()
    model.save_pretrained(flags.workdir / "model")
    tokenizer.save_pretrained(flags.workdir / "model")


if __name__ == "__main__":
    main()
