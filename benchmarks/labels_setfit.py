"""SetFit with its paper's recipe, on a folder that labels.py wrote. It needs `pip install setfit`.

python benchmarks/labels_setfit.py runs/labels/data/banking-8-0 [--bfloat16]
"""

import argparse
import pathlib
import tempfile
import time

import datasets
import setfit
import torch
from labels_data import MINI_LM, read_rows

from bertjax.system import process


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--pairs", type=int, default=20, help="of each kind, for each text")
    parser.add_argument("--bfloat16", action="store_true")
    flags = parser.parse_args()
    process.keep_freed_memory()
    train, test = (
        datasets.Dataset.from_list([{"text": text, "label": label} for text, label in read_rows(flags.folder / name)])
        for name in ("train.csv", "test.csv")
    )
    began = time.monotonic()
    model = setfit.SetFitModel.from_pretrained(MINI_LM)
    with tempfile.TemporaryDirectory() as scratch:
        arguments = setfit.TrainingArguments(scratch, num_iterations=flags.pairs, save_strategy="no", report_to="none")
        trainer = setfit.Trainer(model, arguments, train)
        with torch.autocast("cpu", enabled=flags.bfloat16, cache_enabled=False):  # The cache would keep old weights.
            trainer.train()

    def accuracy() -> float:
        found = model.predict(list(test["text"]))
        return 100 * sum(own == right for own, right in zip(found, test["label"], strict=True)) / len(test)

    print(f"SetFit: {accuracy():.1f} in {time.monotonic() - began:.0f} s")
    model.model_head.set_params(C=100).fit(model.encode(list(train["text"])), list(train["label"]))
    print(f"The same, with a weak penalty on its head: {accuracy():.1f}")


if __name__ == "__main__":
    main()
