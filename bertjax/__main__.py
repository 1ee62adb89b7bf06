"""`bertjax NAME ...` is `python -m bertjax.NAME ...`."""

import argparse
import importlib
import sys

from bertjax.system import cli

COMMANDS = {
    "train": "pre-train a model from text; running it again resumes",
    "prepare": "only tokenise the corpus and report on it",
    "clean": "take copies, boilerplate and other unwanted text out of a corpus",
    "plan": "say whether a run fits a TPU slice or some GPUs, and what it will cost",
    "check": "try this machine or slice in a few minutes, before a long run",
    "finetune": "train a task model and score it",
    "evaluate": "score a model on a labelled file or a corpus",
    "predict": "run a model on text",
    "search": "find documents by their words and an embedder's vectors",
    "convert": "convert a model between Hugging Face and TF1 formats",
    "vocab": "learn a vocabulary, or replace, trim or extend a model's",
    "report": "show the curves, scores and mistakes of one or more runs on an HTML page",
}


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="bertjax",
        epilog="\n".join(f"{name:10}{purpose}" for name, purpose in COMMANDS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("command", choices=COMMANDS)
    command = parser.parse_args(sys.argv[1:2]).command
    return cli.run(importlib.import_module(f"bertjax.{command}").main, sys.argv[2:])


if __name__ == "__main__":
    sys.exit(main())
