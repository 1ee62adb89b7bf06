import numpy as np
import pytest
import support

from bertjax.data.corpus import sources as corpus
from bertjax.data.sampling.tfrecords import Records
from bertjax.errors import UserError
from bertjax.system.files import path
from bertjax.system.runtime import tensorflow


def write(file, numbers, predictions=2):
    """Records whose ids are their own number."""
    tf = tensorflow()
    with tf.io.TFRecordWriter(str(file)) as writer:
        for number in numbers:
            example = tf.train.Example()
            lists = {
                "input_ids": [number] * 8,
                "input_mask": [1] * 8,
                "segment_ids": [0] * 8,
                "next_sentence_labels": [0],
            }
            for name, values in (
                lists | dict.fromkeys(("masked_lm_positions", "masked_lm_ids"), [1] * predictions)
            ).items():
                example.features.feature[name].int64_list.value.extend(values)
            example.features.feature["masked_lm_weights"].float_list.value.extend([1] * predictions)
            writer.write(example.SerializeToString())


def open_records(folder, vocab_size=1000):
    records = Records(corpus.open_sources(f"{folder}/*.tfrecord", corpus.Reading()))
    records.index(path(folder / "index"), vocab_size)
    return records


def test_each_epoch_has_every_record_once_and_any_step_can_be_entered(tmp_path):
    write(tmp_path / "a.tfrecord", range(70))
    write(tmp_path / "b.tfrecord", range(70, 200))
    records = open_records(tmp_path)

    def numbers(start, rows=range(10), seed=0):
        return np.array(
            [batch["input_ids"][:, 0] for batch in records.batches(start, 40, 10, np.array(rows), seed, True)]
        )

    assert numbers(0, seed=None).ravel().tolist() == [*range(200)] * 2
    first, second = numbers(0).reshape(2, 200).tolist()
    assert sorted(first) == sorted(second) == [*range(200)] != first != second
    np.testing.assert_array_equal(numbers(33, range(5, 10)), numbers(0)[33:, 5:])


def test_foreign_mixed_and_truncated_records_are_named_before_training(tmp_path):
    write(tmp_path / "a.tfrecord", range(10))
    with pytest.raises(UserError, match="has the id 9, but the vocabulary has 5"):
        open_records(tmp_path, 5)
    write(tmp_path / "b.tfrecord", range(10), predictions=3)
    with pytest.raises(UserError, match="b.tfrecord has records that differ"):
        open_records(tmp_path)
    (tmp_path / "b.tfrecord").write_bytes((tmp_path / "a.tfrecord").read_bytes()[:-9])
    with pytest.raises(UserError, match="b.tfrecord is truncated"):
        open_records(tmp_path)


def test_every_source_counts_towards_the_name_of_the_index(nano, tmp_path, capsys):
    for number in range(6):
        write(tmp_path / f"{number}.tfrecord", [1000 if number == 5 else 5 + number] * 8)
    flags = [*nano, f"--config.data.store={tmp_path}/store", "--config.steps=2", "--config.batch_size=4"]

    def train(*numbers):
        listed = ",".join(f"{tmp_path}/{number}.tfrecord" for number in numbers)
        return support.run_train(*flags, f"--config.data.corpus={listed}", f"--workdir={tmp_path}/run{numbers[-1]}")

    assert train(0, 1, 2, 3, 4) == 0
    assert train(0, 1, 2, 3, 5) == 1 and "5.tfrecord has the id 1000" in capsys.readouterr().err
