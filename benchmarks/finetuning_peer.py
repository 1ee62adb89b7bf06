"""`bertjax finetune` as transformers' examples do it, with dynamic padding and fused AdamW, for comparison.

It takes the same flags. Only the config, the allocator setting, the file readers and the scorers are bertjax's.
Multi-label runs are scored by scikit-learn.
"""

import itertools
import json
import math
import pathlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import sklearn.metrics
import torch
import transformers

from bertjax import tasks
from bertjax.config import load
from bertjax.data.tables.source import ReadOptions
from bertjax.system import cli, process
from bertjax.tasks import metrics, outcomes, splits
from bertjax.tasks.task import from_fields

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
EVAL_BATCH = 64

Feature = dict[str, Any]


class Classification:
    model_class = transformers.AutoModelForSequenceClassification

    def __init__(self, config: Any, labels: Sequence[str], tokenizer: Any):
        self.config, self.labels, self.tokenizer = config, labels, tokenizer

    def features(self, examples: Sequence[Any]) -> list[Feature]:
        pairs = [example.text_pair for example in examples] if self.config.data.text_pair else None
        encoded = self.tokenizer([e.text for e in examples], pairs, truncation=True, max_length=self.config.max_length)
        labels = [self.target(example.label) for example in examples]
        rows = zip(encoded["input_ids"], encoded["token_type_ids"], labels, strict=True)
        return [{"input_ids": ids, "token_type_ids": types, "labels": label} for ids, types, label in rows]

    def target(self, label: Any) -> Any:
        return self.labels.index(label) if isinstance(label, str) else label or 0

    def score(self, examples: Sequence[Any], features: Sequence[Feature], logits: Sequence[np.ndarray]) -> Any:
        gold = [feature["labels"] for feature in features]
        if len(self.labels) == 1:
            return metrics.regression(gold, [row[0] for row in logits])
        return metrics.classification(gold, [row.argmax() for row in logits], len(self.labels))


class MultiLabel(Classification):
    def target(self, label: Any) -> Any:
        """From floats, transformers takes the problem to be multi-label. A tuple is not padded as a list would be."""
        return tuple(float(name in (label or ())) for name in self.labels)

    def score(self, examples: Sequence[Any], features: Sequence[Feature], logits: Sequence[np.ndarray]) -> Any:
        gold, predicted = np.array([feature["labels"] for feature in features]) > 0, np.array(logits) > 0
        return {
            "f1": sklearn.metrics.f1_score(gold, predicted, average="micro"),
            "macro_f1": sklearn.metrics.f1_score(gold, predicted, average="macro", zero_division=0),
            "accuracy": sklearn.metrics.accuracy_score(gold, predicted),
        }


class Tagging(Classification):
    model_class = transformers.AutoModelForTokenClassification

    def features(self, examples: Sequence[Any]) -> list[Feature]:
        words = [list(example.words) for example in examples]
        encoded = self.tokenizer(words, is_split_into_words=True, truncation=True, max_length=self.config.max_length)
        features = []
        for index, example in enumerate(examples):
            owners = encoded.word_ids(index)
            firsts = {word: owners.index(word) for word in owners if word is not None}
            labels = [-100] * len(owners)
            for word, position in firsts.items():
                labels[position] = self.labels.index(example.label[word])
            features.append({"input_ids": encoded["input_ids"][index], "labels": labels, "_firsts": firsts})
        return features

    def score(self, examples: Sequence[Any], features: Sequence[Feature], logits: Sequence[np.ndarray]) -> Any:
        predicted = [
            [self.labels[row[f["_firsts"][i]].argmax()] if i in f["_firsts"] else "O" for i in range(len(e.words))]
            for e, f, row in zip(examples, features, logits, strict=True)
        ]
        gold, words = [example.label for example in examples], [example.words for example in examples]
        return outcomes.Entities(gold, predicted, words).scores()


class Span(Classification):
    model_class = transformers.AutoModelForQuestionAnswering

    def features(self, examples: Sequence[Any]) -> list[Feature]:
        tokenizer, task = self.tokenizer, self.config.task
        questions = tokenizer([example.question for example in examples], add_special_tokens=False)["input_ids"]
        contexts = tokenizer([e.context for e in examples], add_special_tokens=False, return_offsets_mapping=True)
        features = []
        for index, example in enumerate(examples):
            head = [tokenizer.cls_token_id, *questions[index][: task.max_query_length], tokenizer.sep_token_id]
            room, (text, begin) = self.config.max_length - len(head) - 1, example.label[0]
            for start in itertools.count(0, task.doc_stride):
                ids, offsets = (contexts[key][index][start : start + room] for key in ("input_ids", "offset_mapping"))
                inside = [len(head) + i for i, (a, b) in enumerate(offsets) if b > begin and a < begin + len(text)]
                whole = inside and offsets[0][0] <= begin and begin + len(text) <= offsets[-1][1]
                features.append(
                    {
                        "input_ids": [*head, *ids, tokenizer.sep_token_id],
                        "token_type_ids": [0] * len(head) + [1] * (len(ids) + 1),
                        "start_positions": inside[0] if whole else 0,
                        "end_positions": inside[-1] if whole else 0,
                        "_place": (example, len(head), offsets),
                    }
                )
                if start + room >= len(contexts["input_ids"][index]):
                    break
        return features

    def score(self, examples: Sequence[Any], features: Sequence[Feature], logits: Sequence[np.ndarray]) -> Any:
        best: dict[str, tuple[float, str]] = {}
        for feature, row in zip(features, logits, strict=True):
            example, first, offsets = feature["_place"]
            starts, ends = row[first : first + len(offsets)].T
            lengths = np.arange(len(offsets)) - np.arange(len(offsets))[:, None]
            allowed = (lengths >= 0) & (lengths < self.config.task.max_answer_length)
            scores = np.where(allowed, starts[:, None] + ends, -np.inf)
            start, end = np.unravel_index(scores.argmax(), scores.shape)
            found = scores.max(), example.context[offsets[start][0] : offsets[end][1]]
            best[example.id] = max(best.get(example.id, found), found)
        found = [{"answer": best[example.id][1], "probability": 1.0} for example in examples]
        return tasks.find("span").score(examples, found, ())


def collate(features: Sequence[Feature]) -> dict[str, torch.Tensor]:
    """Pads to the batch's longest sequence."""
    length = max(len(feature["input_ids"]) for feature in features)
    columns = {key: [feature[key] for feature in features] for key in features[0] if not key.startswith("_")}
    columns["attention_mask"] = [[1] * len(ids) for ids in columns["input_ids"]]
    for key, values in columns.items():
        if isinstance(values[0], list):
            columns[key] = [value + [-100 if key == "labels" else 0] * (length - len(value)) for value in values]
    return {key: torch.tensor(values).to(DEVICE, non_blocking=True) for key, values in columns.items()}


def shuffled_batches(features: Sequence[Feature], size: int) -> Iterator[dict[str, torch.Tensor]]:
    while True:
        for indices in torch.randperm(len(features)).split(size):
            yield collate([features[index] for index in indices.tolist()])


def autocast(config: Any = None) -> Any:
    """bfloat16 on a GPU, as in bertjax, or where the config asks for it."""
    is_asked = config is not None and config.precision == "bfloat16"
    return torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda" or is_asked)


def train(model: Any, features: Sequence[Feature], config: Any) -> None:
    steps = config.steps or round(config.epochs * math.ceil(len(features) / config.batch_size))
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": config.optimizer.weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, config.learning_rate, eps=config.optimizer.epsilon, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, int(config.warmup * steps), steps)
    model.train()
    for batch in itertools.islice(shuffled_batches(features, config.batch_size), steps):
        with autocast(config):
            loss = model(**batch).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.optimizer.clip_norm)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


@torch.no_grad()
def predict(model: Any, features: Sequence[Feature]) -> Iterator[np.ndarray]:
    model.eval()
    for start in range(0, len(features), EVAL_BATCH):
        batch = collate(features[start : start + EVAL_BATCH])
        with autocast():
            outputs = model(**{key: value for key, value in batch.items() if key.endswith(("_ids", "_mask"))})
        logits = outputs.logits if "logits" in outputs else torch.stack([outputs.start_logits, outputs.end_logits], -1)
        yield from logits.float().cpu().numpy()


def main() -> None:
    parser = cli.config_parser("peer", __doc__)
    cli.add_workdir(parser)
    flags, overrides = cli.parse(parser, None)
    config, workdir = load(flags.config, overrides), pathlib.Path(cli.workdir(flags))
    process.keep_freed_memory()  # As `finetune` does.
    torch.manual_seed(config.seed)
    kind = tasks.find(config.task.kind)
    reader = kind.variant(from_fields(kind.settings_class, config.task))
    data = splits.read(reader, from_fields(ReadOptions, config.data))
    tokenizer = transformers.BertTokenizerFast.from_pretrained(config.init)
    task_class = {"classification": Classification, "tagging": Tagging, "span": Span}[config.task.kind]
    if config.task.multi_label:
        task_class = MultiLabel
    task = task_class(config, data.labels, tokenizer)
    model = task.model_class.from_pretrained(config.init, num_labels=len(data.labels) or 2).to(DEVICE)

    train(model, task.features(data.cases.pop("train")), config)
    results = {}
    for split, examples in data.cases.items():
        features = task.features(examples)
        logits = list(predict(model, features))
        if examples[0].label is not None:
            results[split] = task.score(examples, features, logits)
    model.save_pretrained(workdir / "model")
    (workdir / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
