"""Times the pre-training step against Hugging Face's PyTorch BERT or ModernBERT, as it comes and tuned.

    python benchmarks/step.py --model base --length 128 --rows 16

Every contender trains the same model on the same stream of examples, with the recipe's dropout, gradient clipping and
the optimizer. Each has its own process, and they take turns. It needs no network. `--model modern` is modern_base.py.
With bfloat16 units, add `--precisions float32 bfloat16`: the peer then counts in its faster one.
"""

import argparse
import dataclasses
import logging
import math
import multiprocessing
import os
import random
import resource
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import ratios

from bertjax.data.sampling import examples, masking, packing
from bertjax.model.config import PRECISIONS, Execution, ModelConfig
from bertjax.system import process
from bertjax.text.wordpiece.tokenizer import SPECIAL_TOKENS, Normalizer, WordPiece

MODELS = {
    "mini": ModelConfig(num_hidden_layers=4, hidden_size=256, num_attention_heads=4, intermediate_size=1024),
    "base": ModelConfig(),
    "large": ModelConfig(num_hidden_layers=24, hidden_size=1024, num_attention_heads=16, intermediate_size=4096),
}
PEERS = ("stock", "eager", "compiled")
POOL = 2048  # Rows. A step's time does not depend on what its rows hold, so tokens are counted over this many.


def modern_base() -> ModelConfig:
    from bertjax.config import stock  # Here, so that the peers' processes do not load JAX.

    return ModelConfig(**{key: value for key, value in stock("modern_base.py").model.items() if value is not None})


def make_rows(config: ModelConfig, length: int, pack: bool) -> packing.Rows:
    """Masked examples from random documents, whose lengths leave about as much padding as Wikipedia's.

    BERT gets sentence pairs. ModernBERT, which has no token types, gets single spans and its own masking rate.
    """
    rng = np.random.default_rng(0)
    per_document = np.ceil(rng.lognormal(3.5, 0.5, 4000 * max(length // 1024, 1))).astype(int)
    starts = np.cumsum([0, *np.ceil(rng.lognormal(3.15, 0.55, per_document.sum())).astype(int)])
    ends = np.cumsum(per_document)
    tokens = rng.integers(len(SPECIAL_TOKENS), config.vocab_size, starts[-1], np.int32)
    text = examples.Documents(tokens, starts, np.column_stack([ends - per_document, ends]))
    tokenizer = WordPiece((*SPECIAL_TOKENS, *map(str, range(len(SPECIAL_TOKENS), config.vocab_size))), Normalizer())
    per_row = packing.examples_per_row(length)
    if config.type_vocab_size:
        excerpts, recipe = examples.pairs(text, length, tokenizer.template, 0.1, random.Random(0)), masking.Masking()
    else:
        excerpts, recipe = examples.single_spans(text, length, tokenizer.template), masking.Masking(rate=0.3)
    placed = packing.place(excerpts, POOL, length, per_row if pack else 1, tokenizer.template)
    rows = masking.mask(packing.assemble(tokens, placed, POOL, length, per_row, tokenizer), recipe, tokenizer, rng)
    unused = () if config.type_vocab_size else ("cls_positions", "next_sentence_labels", "next_sentence_weights")
    order = rng.permutation(POOL)
    return {name: array[order] for name, array in rows.items() if name not in unused}


def work_per_row(config: ModelConfig, rows: packing.Rows) -> tuple[float, float]:
    """Real tokens, and the FLOPs that they need. Padding counts for nothing."""
    real = rows["example_ids"] > 0
    pairs = (2.0 * rows["position_ids"][real] + 1).sum()
    flops = config.training_flops(float(real.sum()), pairs, float(rows["masked_weights"].sum()))
    return real.sum() / len(real), flops / len(real)


def serve(pipe: Connection, library: str, clock: Callable[[], float], *arguments: Any) -> None:
    """A contender's process: builds it, then answers calls of its methods."""
    logging.basicConfig(format="%(message)s")
    logging.getLogger("bertjax").setLevel(logging.INFO)
    process.keep_freed_memory()  # As `train` does; and the peers get what we give ourselves.
    if library == "bertjax":
        from step_bertjax import Contender
    else:
        from step_peer import Contender  # type: ignore[assignment]
    contender = Contender(*arguments)
    while request := pipe.recv():
        start = clock()
        answer = getattr(contender, request[0])(*request[1:])
        pipe.send((answer, clock() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


class Worker:
    def __init__(self, library: str, *arguments: Any):
        context = multiprocessing.get_context("spawn")
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=serve, args=(theirs, library, *arguments))
        self.process.start()
        theirs.close()
        self.taken, self.resident = 0.0, 0

    def ask(self, *request: Any) -> Any:
        self.pipe.send(request)
        answer, self.taken, kibibytes = self.pipe.recv()
        self.resident = 1024 * kibibytes
        return answer

    def matmul_rate(self, size: int, repeats: int) -> float:
        """The best of several tries, since anything that disturbs one can only slow it."""
        self.ask("load_matrix", size)
        least = math.inf
        for _ in range(3):
            self.ask("multiply", repeats)
            least = min(least, self.taken)
        return 2 * size**3 * repeats / least

    def seconds(self, batch: packing.Rows, steps: int, warm_up: int) -> float:
        """A step's time. Memory is handed back after the turn, since the contenders share a device."""
        self.ask("load", batch)
        if warm_up:
            self.ask("train", warm_up)
        loss = self.ask("train", steps)
        taken = self.taken / steps
        self.ask("rest")
        if not np.isfinite(loss):
            raise FloatingPointError(f"The loss is {loss}.")
        return taken


class Entry(NamedTuple):
    name: str  # "bertjax", or one of `PEERS`.
    precision: str
    pool: str  # "packed" or "unpacked".


def compare(flags: argparse.Namespace, config: ModelConfig, workers: dict[Any, Worker], pools: dict[str, Any]) -> None:
    """`workers` are by name and precision."""
    entries = [Entry("bertjax", precision, "packed") for precision in flags.precisions]
    entries += [
        Entry(name, precision, "unpacked") for name, precision in workers if name != "bertjax" or flags.unpacked
    ]

    def turn(entry: Entry, number: int, steps: int, warm_up: int) -> float:
        chosen = (number * flags.rows + np.arange(flags.rows)) % POOL
        batch = {key: array[chosen] for key, array in pools[entry.pool].items()}
        return workers[entry.name, entry.precision].seconds(batch, steps, warm_up)

    for name, precision in reversed(workers):  # Compilation is not timed.
        turn(Entry(name, precision, "unpacked"), 0, 1, 0)
    ours = workers["bertjax", flags.precisions[-1]]
    hardware, peak = ours.ask("hardware")
    on_cpu = flags.device == "cpu"
    steps, warm_up = flags.steps or (1 if on_cpu else 5), 0 if on_cpu else 1
    seconds: dict[Entry, list[float]] = {entry: [] for entry in entries}
    ceilings = {precision: 0.0 for _, precision in workers}
    for number in range(flags.rounds):
        for entry in entries:
            seconds[entry].append(turn(entry, number, steps, warm_up))
        for (_, precision), worker in workers.items():
            ceilings[precision] = max(ceilings[precision], worker.matmul_rate(*((2048, 1) if on_cpu else (8192, 20))))

    work = {pool: np.multiply(work_per_row(config, rows), flags.rows) for pool, rows in pools.items()}
    speeds = {entry: work[entry.pool][:, None] / taken for entry, taken in seconds.items()}  # [(tokens, FLOPs), rounds]
    fills = ", ".join(f"{pool} {tokens / flags.rows / flags.length:.1%}" for pool, (tokens, _) in work.items())
    print(
        f"{flags.model}, {flags.rows} x {flags.length}, {flags.rounds} rounds of {steps} step(s). Rows filled: {fills}."
    )
    rates = ", ".join(f"{rate / 1e9:,.0f} GFLOP/s in {precision}" for precision, rate in ceilings.items())
    print(f"{hardware}. The best that either library multiplied square matrices at: {rates}.")
    print(f"{'':30}{'ms a step':>10}{'tokens/s':>10}{'MFU':>8}{'of matmul':>11}{'peak GiB':>10}")
    for entry, speed in speeds.items():
        tokens, flops = np.median(speed, axis=1)
        worker, ceiling = workers[entry.name, entry.precision], ceilings[entry.precision]
        memory = worker.resident if on_cpu else worker.ask("peak_memory")
        print(
            f"{', '.join(entry):30}{1e3 * np.median(seconds[entry]):10.1f}{tokens:10,.0f}"
            f"{f'{flops / peak:.1%}' if peak else '':>8}{flops / ceiling:11.1%}{memory / 2**30:10.1f}"
        )
    print_ratios({entry: tokens for entry, (tokens, _) in speeds.items()})
    if flags.profile:
        print(ours.ask("profile"))


def print_ratios(tokens_a_second: dict[Entry, np.ndarray]) -> None:
    """Each of our entries against the fastest tuned peer and the fastest stock one, round by round."""
    for label, names in (("tuned", ("eager", "compiled")), ("stock", ("stock",))):
        peers = [entry for entry in tokens_a_second if entry.name in names]
        if not peers:
            continue
        peer = max(peers, key=lambda entry: np.median(tokens_a_second[entry]))
        for ours in (entry for entry in tokens_a_second if entry.name == "bertjax"):
            ratio = ratios.describe(tokens_a_second[ours] / tokens_a_second[peer])
            print(f"{ours.pool}, {ours.precision}, against {label} ({peer.name}, {peer.precision}): {ratio}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=[*MODELS, "modern"], default="mini", help="mini is 4 x 256")
    parser.add_argument("--layers", type=int, help="in place of the model's own number")
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--device", choices=("cpu", "cuda", "tpu"), default="cpu")
    parser.add_argument(
        "--precisions", nargs="+", choices=PRECISIONS, help="default: float32 on a CPU, and otherwise bfloat16"
    )
    parser.add_argument("--peer-precisions", nargs="+", choices=PRECISIONS, help="default: the same")
    parser.add_argument("--attention", default="auto", help="as the config key")
    parser.add_argument(
        "--peers", nargs="*", choices=PEERS, default=PEERS, help="eager and compiled are the tuned ones"
    )
    parser.add_argument("--unpacked", action="store_true", help="also time bertjax on the peers' rows")
    parser.add_argument("--accumulation", type=int, default=0, help="as the config key")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--steps", type=int, help="in a turn; 1 on a CPU and otherwise 5")
    parser.add_argument("--profile", action="store_true", help="also show where bertjax's time goes")
    parser.add_argument("--cpu-time", action="store_true", help="count CPU-seconds: for one core of a busy machine")
    flags = parser.parse_args()
    clock = time.process_time if flags.cpu_time else time.perf_counter

    flags.precisions = flags.precisions or [Execution.on(flags.device).dtype]

    config = MODELS.get(flags.model) or modern_base()
    config = dataclasses.replace(config, num_hidden_layers=flags.layers or config.num_hidden_layers)
    pools = {"packed": make_rows(config, flags.length, True), "unpacked": make_rows(config, flags.length, False)}
    first = {name: array[: flags.rows] for name, array in pools["unpacked"].items()}

    os.environ["JAX_PLATFORMS"] = flags.device
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false" if flags.peers else "true")
    workers = {}
    for precision in flags.precisions:
        workers["bertjax", precision] = Worker(
            "bertjax", clock, config, precision, first, flags.attention, flags.accumulation
        )
    for precision in flags.peer_precisions or flags.precisions:
        for name in flags.peers if flags.device != "tpu" else ():
            workers[name, precision] = Worker("torch", clock, config, precision, name, flags.device)
    try:
        compare(flags, config, workers, pools)
    finally:
        for worker in workers.values():
            worker.process.terminate()


if __name__ == "__main__":
    main()
