"""datatrove's four MinHash stages, for cleaning.py: `python cleaning_datatrove.py CORPUS OUTPUT`."""

import sys

from datatrove.executor import LocalPipelineExecutor
from datatrove.pipeline.dedup import minhash
from datatrove.pipeline.readers import JsonlReader
from datatrove.pipeline.writers import JsonlWriter
from datatrove.utils.word_tokenizers import WordTokenizer


class Spaces(WordTokenizer):
    """Far quicker than its default, spaCy. The text has lost its punctuation by the time it gets here."""

    def word_tokenize(self, text):
        return text.split()

    def sent_tokenize(self, text):
        raise NotImplementedError

    def span_tokenize(self, text):
        raise NotImplementedError


def main(corpus: str, output: str) -> None:
    config = minhash.MinhashConfig(n_grams=5, num_buckets=24, hashes_per_bucket=9)
    signatures, buckets, clusters = (f"{output}/{name}" for name in ("signatures", "buckets", "clusters"))
    stages = [
        ([JsonlReader(corpus), minhash.MinhashDedupSignature(signatures, config, language=Spaces())], 1),
        ([minhash.MinhashDedupBuckets(signatures, buckets, config=config)], config.num_buckets),
        ([minhash.MinhashDedupCluster(buckets, clusters, config)], 1),
        (
            [
                JsonlReader(corpus),
                minhash.MinhashDedupFilter(clusters),
                JsonlWriter(f"{output}/kept", compression=None),
            ],
            1,
        ),
    ]
    for number, (steps, tasks) in enumerate(stages):
        LocalPipelineExecutor(steps, tasks=tasks, workers=1, logging_dir=f"{output}/logs/{number}").run()


if __name__ == "__main__":
    main(*sys.argv[1:])
