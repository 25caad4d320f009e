"""Encodes texts for a head that outputs the hidden state of each token."""

from clozekit.linking.linker import Linker
from clozekit.schemas.manifest import TaskSpec
from clozekit.tasks.base import Task
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tasks.tag import EntityTaggingTask
from clozekit.tokens.tokenizer import Tokenizer


class _HiddenStateTask(EntityTaggingTask):
    head = EMBEDDING_HEAD


def build_hidden_state_task(tokenizer: Tokenizer, max_length: int | None, linker: Linker | None) -> Task:
    """Return a task with a tagger's windows, in which each token has one output row."""
    return _HiddenStateTask(TaskSpec(max_length=max_length, exact_spans=False), tokenizer, linker)
