"""Measures what a model loses in other runtimes, which have neither clozekit's windows nor its span decoding."""

from collections.abc import Sequence
from dataclasses import replace

from clozekit.inference.predictor import Backend, iter_record_outputs
from clozekit.schemas.results import AblationScores
from clozekit.tasks.base import EncodedRecord, Task
from clozekit.tasks.common.issues import EXCEEDS_MAX_LENGTH

_MAX_ROWS = 2000  # bounds the time, and the memory of the retained logits


def compute_ablation_scores(
    backend: Backend, task: Task, encoded_records: Sequence[EncodedRecord], score: float
) -> AblationScores:
    """Return the main metric with and without each feature that these rows use. `score` is that of all rows."""
    if not (task.character_head or any(map(_has_multiple_windows, encoded_records))):
        return AblationScores(rows=len(encoded_records), score=score)
    sample = encoded_records[:: -(-len(encoded_records) // _MAX_ROWS)]
    outputs = list(iter_record_outputs(backend, sample))
    scores = AblationScores(rows=len(sample), score=task.compute_metrics(outputs).metrics[task.main_metric])
    if long_records := [encoded.record for encoded in sample if _has_multiple_windows(encoded)]:
        # sentence-transformers truncates at a bi-encoder's `max_length`, and transformers at the encoder's limit.
        max_length = task.spec.max_length if task.spec.truncation_side else task.length_limit
        truncating_task = replace(task, truncates_texts=True).with_spec(max_length=max_length)
        truncated_outputs = [output for output in outputs if not _has_multiple_windows(output[0])]
        truncated_outputs += iter_record_outputs(backend, truncating_task.encode_records(long_records))
        scores["without_windows"] = task.compute_metrics(truncated_outputs).metrics[task.main_metric]
    if task.character_head:
        token_task = replace(task, is_third_party=True, decodes_tokens=True).with_spec(exact_spans=False, min_score=0)
        # The tokens are the same, so only the decoding contexts are rebuilt.
        token_records = token_task.encode_records([encoded.record for encoded, _ in outputs])
        token_outputs = zip(token_records, ({task.head: logits[task.head]} for _, logits in outputs), strict=True)
        scores["without_exact_spans"] = token_task.compute_metrics(token_outputs).metrics[task.main_metric]
    return scores


def _has_multiple_windows(encoded: EncodedRecord) -> bool:
    return any(issue.kind is EXCEEDS_MAX_LENGTH for issue in encoded.issues)
