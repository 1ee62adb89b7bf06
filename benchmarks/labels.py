"""Fine-tunes with only `init` and the data given, and scores on test sets. Each run is a whole command, timed.

    python benchmarks/labels.py --data DATA [--draws 3] [--sweep | --plain] [ROW ...]

--sweep   four rates and two lengths of training in place of the run's own choices
--plain   the settings that the run chose, given as flags, with nothing chosen, calibrated or compared

The rules were made on the rows before `mrpc`. A finished run is not repeated.
"""

import argparse
import json
import pathlib
import statistics
import subprocess
import sys
import time
from typing import Any, NamedTuple

import labels_data
from labels_data import BERT_TINY, MINI_LM


class Setting(NamedTuple):
    data: str
    model: str
    metric: str = "accuracy"
    config: str = "classify"
    keys: tuple[str, ...] = ()  # Only what says how the data is to be read.
    sweep: tuple[tuple[float, ...], tuple[int, ...]] = ((1e-4, 3e-4, 1e-3, 3e-3), (3, 10))  # Rates, and epochs.


ROWS = {
    "banking-8": Setting("banking-8", MINI_LM),
    "sst2-60": Setting("sst2-60", MINI_LM),
    "sst2-2000": Setting("sst2-2000", BERT_TINY, sweep=((3e-5, 1e-4, 3e-4, 1e-3), (3, 10))),
    "banking-all": Setting("banking-all", BERT_TINY),
    "sst2-rare": Setting("sst2-rare", BERT_TINY, "macro_f1"),
    "ncbi": Setting("ncbi", BERT_TINY, "f1", "conll", sweep=((1e-4, 3e-4, 1e-3, 3e-3), (4, 12))),
    "student": Setting("banking-8", BERT_TINY, keys=("data.unlabelled=unlabelled.csv",)),
    "banking-noisy": Setting("banking-noisy", BERT_TINY),
    "mrpc": Setting("mrpc", BERT_TINY),
    "stsb": Setting("stsb", BERT_TINY, "spearman", keys=("data.labels=score",)),
    "wnut": Setting("wnut", BERT_TINY, "f1", "conll"),
    "codah": Setting("codah", BERT_TINY, keys=("task.kind=choice",)),
}
NOTHING_CHOSEN = ("keep_best=False", "calibrate=False", "baselines=False")


def finetune(row: str, draw: int, flags: argparse.Namespace, name: str = "", *keys: str) -> dict[str, Any]:
    """Returns a run's results, with its `seconds` and its `workdir`."""
    setting, workdir = ROWS[row], flags.output / f"{row}-{draw}{name}"
    data, note = flags.output / "data" / f"{setting.data}-{draw}", workdir / "seconds.txt"
    if not note.exists():
        labels_data.write(setting.data, flags.data, data, draw)
        keys += (f"init={setting.model}", f"data.path={data}", f"seed={draw}", *setting.keys)
        if row == "student":
            keys += (f"teacher={finetune('banking-8', draw, flags)['workdir']}",)
        command = [sys.executable, "-m", "bertjax", "finetune", f"--config=configs/finetune/{setting.config}.py"]
        began = time.monotonic()
        done = subprocess.run(
            [*command, f"--workdir={workdir}", *(f"--config.{key}" for key in keys)], capture_output=True, text=True
        )
        if not (workdir / "results.json").exists():
            sys.exit(done.stderr)
        (workdir / "log.txt").write_text(done.stderr)
        note.write_text(str(time.monotonic() - began))
    return json.loads((workdir / "results.json").read_text()) | {"seconds": float(note.read_text()), "workdir": workdir}


def show(title: str, metric: str, runs: list[dict[str, Any]]) -> None:
    def mean(results: list[dict[str, Any]], name: str = metric) -> str:
        return f"{100 * statistics.fmean(each['test'][name] for each in results):.1f}"

    each = " ".join(mean([run]) for run in runs)
    others = [f"{name} {mean([run['baselines'][name] for run in runs])}" for name in runs[0].get("baselines", ())]
    if "calibration_error" in runs[0]["test"]:
        others.append(f"calibration error {mean(runs, 'calibration_error')}")
    seconds = statistics.fmean(run["seconds"] for run in runs)
    print(f"{title}: {metric} {mean(runs)} ({each}) in {seconds:.0f} s; {', '.join(others)}", flush=True)


def as_chosen(workdir: pathlib.Path) -> list[str]:
    config = json.loads((workdir / "config.json").read_text())
    keys = [f"{key}={config[key]}" for key in ("learning_rate", "epochs", "max_length", "fit_head")]
    is_frozen = (workdir / "best.json").exists() and not json.loads((workdir / "best.json").read_text())["step"]
    return [*keys, f"head.freeze_encoder={is_frozen}", f"head.mean_layer={config['head']['mean_layer']}"]


def show_suspects(workdir: pathlib.Path, data: pathlib.Path) -> None:
    right = {text.strip(): label for text, label in labels_data.read_rows(data / "banking77/train.csv")}
    listed = map(json.loads, (workdir / "suspect_labels.jsonl").read_text().splitlines())
    were_changed = [right[row["text"]] != row["label"] for row in listed]
    print(f"  changed: {sum(were_changed[:25])} of the first 25 suspects, {sum(were_changed)} of {len(were_changed)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", default=list(ROWS))
    parser.add_argument("--data", type=pathlib.Path, required=True)
    parser.add_argument("--output", type=pathlib.Path, default=pathlib.Path("runs/labels"))
    parser.add_argument("--draws", type=int, default=3)
    parser.add_argument("--sweep", action="store_true")
    parser.add_argument("--plain", action="store_true")
    flags = parser.parse_args()
    for row in flags.rows:
        metric, (rates, lengths) = ROWS[row].metric, ROWS[row].sweep
        if flags.sweep:
            for rate, epochs in ((rate, epochs) for epochs in lengths for rate in rates):
                keys = (f"learning_rate={rate}", f"epochs={epochs}", *NOTHING_CHOSEN)
                runs = [finetune(row, draw, flags, f"-{rate}-{epochs}", *keys) for draw in range(flags.draws)]
                show(f"{row} at {rate} for {epochs} epochs", metric, runs)
            continue
        runs = [finetune(row, draw, flags) for draw in range(flags.draws)]
        show(row, metric, runs)
        if row == "banking-noisy":
            show_suspects(runs[0]["workdir"], flags.data)
        if flags.plain:
            keys = (*as_chosen(runs[0]["workdir"]), *NOTHING_CHOSEN)
            show(f"{row}, a plain run", metric, [finetune(row, 0, flags, "-plain", *keys)])


if __name__ == "__main__":
    main()
