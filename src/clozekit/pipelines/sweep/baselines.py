"""Fits and evaluates the task's baselines on a sweep's data."""

import logging
import time
import warnings
from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
from threadpoolctl import threadpool_limits

from clozekit.arrays import FloatArray
from clozekit.baselines.interface import MAJORITY_BASELINE, Baseline
from clozekit.data.folds import Fold, get_fold_indices, merge_folds
from clozekit.errors import ClozekitError
from clozekit.evaluation.result_store import EvaluatedRun, ModelResult
from clozekit.inference.predictor import iter_record_logits, sort_outputs
from clozekit.inference.span_embeddings import SpanEncoder
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.device import DeviceContext
from clozekit.modeling.serialization.weights import load_network
from clozekit.pipelines.finetuning_data import FinetuneData, open_base_model
from clozekit.pipelines.finetuning_plan import build_training_task
from clozekit.pipelines.leakage import compute_folded_keys
from clozekit.pipelines.sweep.candidate import SweepCandidate
from clozekit.pipelines.sweep.grid import build_trial_options
from clozekit.reporting.logging_config import suppress_logging
from clozekit.reporting.progress import track_progress
from clozekit.schemas.options import SweepOptions
from clozekit.schemas.record_serialization import serialize_record
from clozekit.schemas.records import Record, Span
from clozekit.storage.fingerprint import compute_digest
from clozekit.tasks.base import Prediction
from clozekit.tasks.probe_baseline import build_probe_baseline
from clozekit.tasks.registry import build_task

log = logging.getLogger(__name__)


def evaluate_baselines(data: FinetuneData) -> Iterator[ModelResult]:
    """Evaluate the baselines that depend on no model."""
    for name, fit in build_task(data.spec).build_baselines(data.reported_rows).items():
        if result := _evaluate_baseline(name, fit, data):
            yield result


def evaluate_linear_probe(options: SweepOptions, data: FinetuneData, candidate: SweepCandidate) -> ModelResult | None:
    """Evaluate the probe of a trained candidate's base model, with the tokenization of its best trial."""
    trial, name = candidate.best_trial, f"linear probe on {candidate.name}"
    assert trial
    embeddings: dict[str, FloatArray] = {}

    @cache
    def load_encoder() -> SpanEncoder:
        trial_options = build_trial_options(options, trial.point, model=candidate.model)
        with suppress_logging():  # its trials have logged the tokenizer's warnings
            return SpanEncoder(open_base_model(trial_options), trial.used["max_length"], options)

    def embed_texts(texts: Sequence[str]) -> FloatArray:
        if new_texts := [text for text in dict.fromkeys(texts) if text not in embeddings]:
            show_progress = partial(track_progress, title=name, unit="texts", total=len(new_texts))
            spans = [[Span(0, len(text))] for text in new_texts]
            embeddings.update(zip(new_texts, load_encoder().embed_spans(new_texts, spans, show_progress), strict=True))
        return np.array([embeddings[text] for text in texts])

    if not (fit := build_probe_baseline(build_task(data.spec), embed_texts)):
        return None
    try:
        with threadpool_limits(options.threads, user_api="blas"):
            result = _evaluate_baseline(name, fit, data)
    except ClozekitError as error:  # a baseline must not discard the sweep's trials
        log.warning("Skipping the %s: %s", name, error)
        return None
    return result and result.model_copy(update={"setup": compute_digest(result.setup, candidate.file_digests)})


def evaluate_untrained_model(
    options: SweepOptions, data: FinetuneData, candidate: SweepCandidate
) -> ModelResult | None:
    """Evaluate a trained candidate's base model, if the task adds no parameters to it."""
    trial = candidate.best_trial
    if not (trial and build_task(data.spec).ranks_rows):
        return None
    trial_options = build_trial_options(options, trial.point, model=candidate.model)
    with suppress_logging():
        base_model = open_base_model(trial_options)
        task = build_training_task(trial_options, data, base_model).with_spec(max_length=trial.used["max_length"])
    config = base_model.add_embedding_modules(base_model.config.with_pooled_head(False))
    network = load_network(
        base_model.path, config.with_entity_types(task.linker.spec.types if task.linker else ()), *task.heads
    )
    backend = TorchBackend(network, DeviceContext.from_options(options)).freeze_network()

    def predict_outcomes(records: Sequence[Record]) -> list[Prediction]:
        encoded_records = task.encode_records(records)
        return task.decode_outcomes(sort_outputs(encoded_records, iter_record_logits(backend, encoded_records)))

    result = _evaluate_baseline(f"untrained {candidate.name}", lambda train: predict_outcomes, data)
    return result and result.model_copy(update={"setup": compute_digest(result.setup, candidate.file_digests)})


def _evaluate_baseline(name: str, fit: Baseline, data: FinetuneData) -> ModelResult | None:
    """Fit on the train split and predict the evaluation split or, without one, do so for each fold."""
    records, is_majority = data.reported_rows, name == MAJORITY_BASELINE
    folds = [Fold(data.splits["train"], records, range(len(records)))] if data.evaluation_split else data.folds
    fold_outcomes, throughputs, train_digests = [], [], []
    for fold in folds:
        evaluated_keys, train_keys = set(compute_folded_keys(fold.holdout)), compute_folded_keys(fold.train)
        train = [record for record, key in zip(fold.train, train_keys, strict=True) if key not in evaluated_keys]
        train_digests.append(is_majority or compute_digest(list(map(serialize_record, train))))
        try:
            with warnings.catch_warnings(action="ignore"):  # about convergence, and classes that every row has
                predict = fit(train)
        except ValueError:  # no row is left, or the texts have no features
            return None
        start_time = time.perf_counter()
        fold_outcomes.append(predict(fold.holdout))
        throughputs.append(None if is_majority else len(fold.holdout) / (time.perf_counter() - start_time))
    run = EvaluatedRun(
        outcomes=merge_folds(folds, fold_outcomes),
        rows_per_second=throughputs[0],  # later folds may use cached features
        fold_indices=[] if data.evaluation_split else get_fold_indices(folds),
    )
    return ModelResult(name=name, setup=compute_digest(name, *train_digests), is_baseline=True, runs=[run])
