"""`faulty_train.py KIND:STEP FLAGS...` is `train` on one device, with something going wrong at that step.

The variable NAN_GRADIENTS lists steps whose gradient is NaN, and DEVICES asks for more devices.
"""

import hashlib
import itertools
import os
import resource
import signal
import sys
import time

os.environ["XLA_FLAGS"] = os.environ["XLA_FLAGS"].replace("device_count=4", f"device_count={os.getenv('DEVICES', 1)}")

import poison  # noqa: E402

from bertjax import train  # noqa: E402
from bertjax.data.sampling import pipeline  # noqa: E402
from bertjax.errors import UserError  # noqa: E402
from bertjax.pretraining import batches as feeds
from bertjax.system import cli  # noqa: E402
from bertjax.training import checkpoints, loop
from bertjax.training import step as train_step  # noqa: E402

kind, _, at = sys.argv[1].partition(":")
supervisor = os.getpid()
controls_of, save, read_ahead = loop.Controls.of, checkpoints.Checkpoints.save, loop.read_ahead


def kill():
    os.kill(supervisor, signal.SIGKILL)  # The process that a scheduler knows.
    time.sleep(60)


def faulty_controls(step, *rest):
    if at and step == int(at):
        if kind == "kill":
            kill()
        if kind == "sigterm":
            os.kill(supervisor, signal.SIGTERM)
            time.sleep(0.5)
        if kind == "hang":
            time.sleep(600)
    return controls_of(step, *rest)


def announcing_tf_data(build, count, shapes, ahead, *rest):
    if ahead:
        print("Batches come from tf.data.", file=sys.stderr)
    return in_order(build, count, shapes, ahead, *rest)


def losing_the_input(batches, count, notice):
    def until_then():
        yield from itertools.islice(batches, int(at))
        raise UserError("The input is gone.")

    return read_ahead(until_then(), count, notice)


def faulty_save(self, step, state):
    self.wait()
    if kind == "full-disk" and step == int(at):  # Writes past this size now fail, as they do on a full disk.
        sys.dont_write_bytecode = True  # Python would keep a file that was cut short.
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (8000, 8000))
    saved = save(self, step, state)
    if kind == "kill-in-save" and step == int(at):
        kill()
    self.wait()  # So that a test knows which checkpoints a later fault finds.
    return saved


def printing_rows(batches, count, notice):
    """Prints a digest of each row that this host feeds its device."""
    for index, fetched in enumerate(read_ahead(batches, count, notice)):
        batch = fetched.batch
        shards = [batch[name].addressable_shards[0] for name in sorted(batch)]
        for row in range(len(shards[0].data)):
            digest = hashlib.sha256(b"".join(shard.data.__array__()[row].tobytes() for shard in shards)).hexdigest()
            where = f"{batch['input_ids'].shape[1]}.{index}.{(shards[0].index[0].start or 0) + row}"
            print(f"ROW {where} {digest[:12]}", file=sys.stderr)
        yield fetched


loop.Controls.of, checkpoints.Checkpoints.save = faulty_controls, faulty_save
in_order, pipeline.prefetched = pipeline.prefetched, announcing_tf_data
feeds._TOKENS_TO_REPAY_TENSORFLOW = 0
if kind == "print-rows":
    loop.read_ahead = printing_rows
if kind == "lose-input":
    loop.read_ahead = losing_the_input
if listed := os.getenv("NAN_GRADIENTS"):
    train_step.make_step = poison.make_step_poisoned_in([int(step) for step in listed.split()])
sys.exit(cli.run(train.main, sys.argv[2:]))
