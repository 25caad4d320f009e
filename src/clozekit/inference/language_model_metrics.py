"""Evaluates a pretrained model on held-out text, with fixed masks and sentence pairs."""

import logging
import math

import numpy as np

from clozekit.batching.batch import Batch
from clozekit.batching.corpus_subset import CorpusSubset
from clozekit.batching.masking import MaskingConfig
from clozekit.batching.pretraining_dataset import MLM_HEAD, NSP_HEAD, PretrainingDataset, build_sequence_plan
from clozekit.batching.samplers import split_by_capacity
from clozekit.batching.sentence_pairs import SentencePairPlan
from clozekit.inference.predictor import Backend
from clozekit.schemas.manifest import SequenceLayout, TaskSpec
from clozekit.tasks.common.probabilities import softmax
from clozekit.tokens.tokenizer import Tokenizer

log = logging.getLogger(__name__)


class LanguageModelEvaluator:
    def __init__(self, corpus: CorpusSubset, spec: TaskSpec, tokenizer: Tokenizer, has_entities: bool) -> None:
        def build_dataset(sequences: SequenceLayout, head: str) -> PretrainingDataset:
            assert spec.max_length
            plan = build_sequence_plan(corpus, sequences, tokenizer, spec.max_length)
            return PretrainingDataset(plan, tokenizer, MaskingConfig(), [head], has_entities)

        unsupported_reason = spec.next_sentence and SentencePairPlan.get_unsupported_reason(corpus)
        if unsupported_reason:
            log.warning("Skipping the next-sentence metrics on the held-out text: %s.", unsupported_reason)
        self._datasets = {MLM_HEAD: build_dataset("packed" if unsupported_reason else spec.sequences, MLM_HEAD)}
        if spec.next_sentence and not unsupported_reason:
            self._datasets[NSP_HEAD] = build_dataset("sentence-pairs", NSP_HEAD)

    def compute_loss_totals(self, backend: Backend, shard: slice = slice(None)) -> np.ndarray:
        """Return one row per head: the target count, the summed loss and the correct next-sentence predictions."""
        totals = np.zeros((len(self._datasets), 3))
        for head_totals, (head, dataset) in zip(totals, self._datasets.items(), strict=True):
            for indices in split_by_capacity(dataset, np.arange(len(dataset))[shard], backend.capacity):
                head_totals += _compute_batch_totals(backend, dataset.build_batch(indices), head)
        return totals

    @staticmethod
    def compute_metrics(totals: np.ndarray) -> dict[str, float]:
        means = (totals[:, 1:] / totals[:, :1].clip(min=1)).tolist()
        metrics = {"loss": means[0][0], "perplexity": math.exp(min(means[0][0], 700))}
        return metrics | ({"nsp_loss": means[1][0], "nsp_accuracy": means[1][1]} if totals[1:, 0].any() else {})


def _compute_batch_totals(backend: Backend, batch: Batch, head: str) -> tuple[float, float, float]:
    positions, targets, _ = batch.head_inputs[head]
    if head == MLM_HEAD:
        return len(positions), backend.compute_losses(batch)[MLM_HEAD], 0
    probabilities = softmax(backend.compute_logits(batch)[NSP_HEAD])[np.arange(len(positions)), targets]
    return len(positions), -np.log(probabilities).sum(), int((probabilities > 0.5).sum())
