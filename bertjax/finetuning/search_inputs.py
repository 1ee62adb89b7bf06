"""What only an embedder's run may learn from: a corpus, and a teacher that searches."""

import dataclasses
import hashlib
import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from bertjax.errors import UserError
from bertjax.finetuning.outputs import MADE_UP
from bertjax.finetuning.settings import TaskSpec
from bertjax.inference.model import Model
from bertjax.interop import loader
from bertjax.interop.bundle import Bundle
from bertjax.model import parameters
from bertjax.model.config import AUTO, POOLINGS
from bertjax.system import files, hosts
from bertjax.tasks import splits
from bertjax.tasks.search import corpus, teachers
from bertjax.tasks.search.adapting import CorpusEmbedder, TrainingText
from bertjax.tasks.search.corpus import StoredCorpus
from bertjax.tasks.search.embedding import DROPOUT, Embedder, EmbeddingSettings
from bertjax.tasks.search.pair_files import Pair
from bertjax.tasks.search.teachers import Teacher
from bertjax.tasks.splits import Splits
from bertjax.training.workdir import Workdir

log = logging.getLogger(__name__)


class SearchInputs(NamedTuple):
    task: Embedder
    data: Splits
    fingerprints: dict[str, str | None]


def find_corpus(spec: TaskSpec) -> corpus.CorpusFiles | None:
    """Returns the corpus that a run is to make its queries from, if it has one."""
    is_wanted = isinstance(spec.settings, EmbeddingSettings) and spec.settings.queries != DROPOUT
    return corpus.find(spec.data) if is_wanted and type(spec.task) is Embedder else None


def from_pairs(spec: TaskSpec, data: Splits) -> SearchInputs:
    """Returns the inputs of an embedder that has a teacher."""
    if not isinstance(data.cases["train"][0], Pair):
        raise UserError(
            "An embedder's teacher needs a corpus, queries with positives, or translations. Leave it unset."
        )
    teacher, fingerprints = _teacher(spec)
    return SearchInputs(Embedder(teacher=teacher), data, fingerprints)


def from_corpus(spec: TaskSpec, found: corpus.CorpusFiles, start: Bundle, room: int, place: Workdir) -> SearchInputs:
    """Tokenises the corpus, and makes up a dev set unless there is a real one."""
    teacher, fingerprints = _teacher(spec)
    if teacher is None and spec.task.is_trained_for(start) and _keeps_pooling(spec, start):
        teacher = teachers.Anchor(Model(start))
    tokenizer = start.tokenizer
    folder = files.path(spec.data.store) if spec.data.store else place.path / "store"
    text = TrainingText(
        StoredCorpus.open(found, folder, tokenizer, room), tokenizer, holds_out="dev" not in found.splits
    )
    log.info(
        "%s is a corpus of %s%s passages, from which queries are made up at each step.",
        *(found.name, "" if text.corpus.is_one_pool else "about ", f"{text.corpus.size:,}"),
    )
    if text.holds_out:
        log.info("There are no real queries, so %d passages are held out to make some up.", len(text.held_out))
    made = text.cases()
    data = splits.beside(spec.task, made, found.splits, spec.data, spec.score_overlap)
    fingerprints["corpus"] = _save(made, text.corpus.fingerprint, place)
    return SearchInputs(
        CorpusEmbedder(text, teacher), dataclasses.replace(data, is_made_up=text.holds_out), fingerprints
    )


def _keeps_pooling(spec: TaskSpec, start: Bundle) -> bool:
    return spec.head.pooling == AUTO or bool(start.embedding and POOLINGS[spec.head.pooling] == start.embedding.pooling)


def _save(made: Mapping[str, Any], fingerprint: str, place: Workdir) -> str:
    """Keeps the made-up splits for `report`, and returns the hash that names them, so that none replaces another."""
    content = json.dumps(made)
    digest = hashlib.sha256(f"{fingerprint}{content}".encode()).hexdigest()[:16]
    hosts.first(lambda: files.write_text(place.path / MADE_UP.format(digest), content))
    return digest


def _teacher(spec: TaskSpec) -> tuple[Teacher | None, dict[str, str | None]]:
    if spec.data.unlabelled:
        raise UserError("data.unlabelled is for classifiers and taggers. Give an embedder its documents as data.path.")
    if not spec.teacher:
        return None, {}
    bundle = loader.load(spec.teacher)
    fingerprint = f"{bundle.tokenizer.fingerprint}-{parameters.checksum(bundle.params)}"
    return teachers.of(Model(bundle), spec.teacher), {"teacher": fingerprint}
