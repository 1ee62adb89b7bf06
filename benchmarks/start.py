"""Times a whole process that fills one blank with BERT-Base: `predict` against transformers.

    python benchmarks/start.py

Both have the model in Hugging Face's cache, and stay offline. They take turns. The first round, in which bertjax
compiles, is reported apart.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time

import numpy as np
import ratios

import bertjax

MODEL = "google-bert/bert-base-uncased"
LINE = "The capital of France is [MASK]."
# Without `pipeline`, which takes longer to import.
PEER = f"""
import torch, transformers
tokenizer = transformers.AutoTokenizer.from_pretrained("{MODEL}")
model = transformers.AutoModelForMaskedLM.from_pretrained("{MODEL}")
inputs = tokenizer(input(), return_tensors="pt")
with torch.inference_mode():
    logits = model(**inputs).logits[inputs["input_ids"] == tokenizer.mask_token_id]
print(tokenizer.convert_ids_to_tokens(logits.topk(5).indices[0]))
"""
COMMANDS = {"bertjax": ["-m", "bertjax", "predict", "--model", MODEL], "transformers": ["-c", PEER]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    flags = parser.parse_args()
    bertjax.load(MODEL)

    seconds: dict[str, list[float]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as cache:
        environment = os.environ | {"BERTJAX_CACHE_DIR": cache, "HF_HUB_OFFLINE": "1"}
        for _ in range(1 + flags.rounds):
            for name, arguments in COMMANDS.items():
                start = time.perf_counter()
                done = subprocess.run(
                    [sys.executable, *arguments], input=LINE, env=environment, capture_output=True, text=True
                )
                seconds[name].append(time.perf_counter() - start)
                if "paris" not in done.stdout:
                    sys.exit(f"{name} did not find the capital:\n{done.stdout}{done.stderr}")

    for name, (first, *later) in seconds.items():
        print(f"{name:13}{np.median(later):5.1f} s; the first call took {first:.1f} s")
    print("Against transformers:", ratios.describe(np.divide(seconds["transformers"][1:], seconds["bertjax"][1:])))


if __name__ == "__main__":
    main()
