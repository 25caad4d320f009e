"""`clozekit export`"""

import logging
import time
from collections.abc import Sequence
from contextlib import nullcontext
from copy import deepcopy
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.data.corpus import TextCorpus
from clozekit.data.splits import sample_records
from clozekit.errors import ClozekitError
from clozekit.evaluation.result_store import read_results
from clozekit.inference.agreement import compute_relative_error, estimate_worst_case_agreement, sample_logits
from clozekit.inference.loading import load_model
from clozekit.inference.model import LoadedModel
from clozekit.inference.onnx_backend import OnnxBackend, import_onnxruntime
from clozekit.inference.predictor import Backend, iter_record_logits, try_encode_records
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.device import DeviceContext
from clozekit.modeling.vocabulary import get_word_embedding_matrix, prune_word_embeddings
from clozekit.optional_imports import import_optional
from clozekit.pipelines.quantization import encode_built_in_records, quantize_model
from clozekit.pipelines.vocabulary_pruning import PrunedVocabulary, iter_corpus_texts, select_vocabulary
from clozekit.reporting.logging_config import suppress_logging
from clozekit.reporting.model_card import write_model_card
from clozekit.schemas.manifest import (
    BEST_DIRECTORY,
    MANIFEST_FILE,
    RESULTS_FILE,
    UNPADDED_GRAPH_FILE,
    Manifest,
    read_manifest,
)
from clozekit.schemas.option_groups import DeviceOptions, InferenceOptions
from clozekit.schemas.options import ExportOptions
from clozekit.schemas.record_serialization import serialize_record
from clozekit.schemas.records import Record
from clozekit.storage.fingerprint import compute_file_digests, compute_fingerprint
from clozekit.storage.hub import get_base_model_name, resolve_model_path
from clozekit.storage.model_files import is_exported, list_dense_weight_files, list_model_files
from clozekit.storage.output_directory import execute_run
from clozekit.tasks.base import EncodedRecord, Prediction, Task
from clozekit.tasks.common.generated_records import generate_records

log = logging.getLogger(__name__)

_REQUIRED_PACKAGES = "onnx onnxscript onnxruntime"
_MAX_DEV_ROWS, _MIN_EVALUATED_ROWS, _GENERATED_ROW_COUNT = 1000, 50, 300
_MIN_FP32_AGREEMENT = 0.99
_MAX_FP32_ERROR, _MAX_INT8_ERROR = 0.01, 0.2
_GENERATED_ROWS_REMEDY = (
    "Generated rows have more near ties than real text. Pass --dev to verify it on your data, or omit --int8."
)
# Read from files that `list_model_files` omits. They are hashed only if set, so that stored fingerprints stay valid.
_HASHED_SPEC_FIELDS = {
    "prompt",
    "excludes_prompt",
    "similarity_function",
    "skips_normalization",
    "embedding_size",
    "score_activation",
    "label_type",
}


class _CheckedRows(NamedTuple):
    records: list[Record]
    description: str
    is_generated: bool = False


class _InferenceResult(NamedTuple):
    sampled_logits: list[FloatArray]  # by record
    decision_logits: list[FloatArray]  # all logits of the main head, by record, if the task `selects_by_logits`
    predictions: list[Prediction]
    seconds: float


def export(options: ExportOptions) -> dict[str, Any]:
    import_onnxruntime("export", _REQUIRED_PACKAGES)
    for module in ("onnx", "onnxscript"):
        import_optional(module, "export", _REQUIRED_PACKAGES)
    if is_exported(path := resolve_model_path(options.model)):
        raise ClozekitError(f"{options.model} is already exported. Pass the original model.")
    load_settings = options.model_dump(include={"model", "max_length", "dictionary", "threads"})
    model = load_model(InferenceOptions(**load_settings, device="cpu", precision="fp32"), embed=options.embed)
    corpus = TextCorpus.from_patterns(options.prune_vocabulary, options.encoding) if options.prune_vocabulary else None
    built_in_records = encode_built_in_records(model) if options.dev is None or corpus else []
    if options.dev is None:
        records = sample_records([encoded.record for encoded in built_in_records], options.limit, options.seed)
    else:
        records = _read_dev_records(options, model)

    def build_export(staging_directory: Path, _: Path) -> Manifest:
        vocabulary = None
        if corpus:
            log.info("Pruning the vocabulary.")
            texts = iter_corpus_texts(corpus, model.build_reader(options.get_column_names(), encoding=options.encoding))
            assert isinstance(model.backend, TorchBackend)
            config, word_embeddings = ModelConfig.from_directory(path), get_word_embedding_matrix(model.backend.network)
            vocabulary = select_vocabulary(model.task, config, texts, built_in_records, word_embeddings)
        checked = _select_checked_rows(options, model.task, path, records, vocabulary)
        return _export_and_verify(options, model, checked, vocabulary, staging_directory)

    model_files = [*list_model_files(path), *list_dense_weight_files(path)]
    corpus_files = corpus.paths if corpus else []
    file_digests = compute_file_digests([*model_files, *corpus_files])
    spec_items = model.task.spec.model_dump(include=_HASHED_SPEC_FIELDS).items()
    fingerprint = compute_fingerprint(options, file_digests, list(map(serialize_record, records)), *spec_items)
    result = execute_run(options, fingerprint, build_export, inputs=[path, *corpus_files])
    result = {name: value for name, value in result.items() if name not in model.manifest.result}
    if corpus:  # the sizes are not stored, because the manifest is one of the files
        result["original_bytes"] = sum(file.stat().st_size for file in model_files)
        result["export_bytes"] = _count_export_bytes(options.out)
    return result


def _count_export_bytes(directory: Path) -> int:
    manifest = read_manifest(directory)
    assert manifest
    paths = [directory / name for name in (MANIFEST_FILE, *manifest.files)]
    return sum(file.stat().st_size for path in paths for file in (path, *path.rglob("*")) if file.is_file())


def _select_checked_rows(
    options: ExportOptions, task: Task, path: Path, records: list[Record], vocabulary: PrunedVocabulary | None
) -> _CheckedRows:
    """Return the rows to verify the export on. `records` are the rows of --dev, or else the built-in rows."""
    if options.dev is not None:
        return _CheckedRows(records, "dev rows")
    if (options.int8 or vocabulary) and (evaluated_rows := _read_evaluated_rows(options, task, path)):
        return evaluated_rows
    if vocabulary:
        log.warning("Without --dev, the effect of pruning on unseen text is not verified. Pass rows to measure it.")
    if options.int8:
        return _generate_rows(options, task, records, vocabulary)
    return _CheckedRows(records, "built-in sentences")


def _read_dev_records(options: ExportOptions, model: LoadedModel) -> list[Record]:
    reader = model.build_reader(options.get_column_names(), encoding=options.encoding)
    if not (records := reader.read_nonblank_records(options.dev)):
        raise ClozekitError("Every text in --dev is empty. Pass rows with non-empty texts, or omit --dev.")
    records = sample_records(records, options.limit or _MAX_DEV_ROWS, options.seed)
    return model.task.prepare_export_records(records, options.seed)


def _read_evaluated_rows(options: ExportOptions, task: Task, model_directory: Path) -> _CheckedRows | None:
    """Return the rows on which `finetune` or `sweep` scored the model, if the private cache has enough of them."""
    run_directory = model_directory.parent if model_directory.name == BEST_DIRECTORY else model_directory
    if options.embed or not (run_directory / RESULTS_FILE).is_file():
        return None
    results = read_results(run_directory)
    if results.is_redacted or len(results.rows) < _MIN_EVALUATED_ROWS:
        return None
    records = task.prepare_export_records(sample_records(results.rows, _MAX_DEV_ROWS, options.seed), options.seed)
    return _CheckedRows(records, f"{results.split} rows of its fine-tuning run")


def _generate_rows(
    options: ExportOptions, task: Task, examples: list[Record], vocabulary: PrunedVocabulary | None = None
) -> _CheckedRows:
    """Generate rows from the vocabulary. The built-in rows are too few to estimate a rate."""
    if vocabulary:  # adjacent random tokens can form a removed token, which says nothing about real text
        records = generate_records(examples, vocabulary.task.tokenizer, 4 * _GENERATED_ROW_COUNT, options.seed)
    else:
        records = generate_records(examples, task.tokenizer, _GENERATED_ROW_COUNT, options.seed)
    records = task.prepare_export_records(records, options.seed)
    with suppress_logging():
        records = [result.record for result in try_encode_records(task, records) if isinstance(result, EncodedRecord)]
        if vocabulary:
            retokenized_indices = set(vocabulary.find_retokenized_indices(records))
            records = [record for index, record in enumerate(records) if index not in retokenized_indices]
    if len(records) < _GENERATED_ROW_COUNT / 2:
        raise ClozekitError(
            f"--int8 requires --dev for {options.model}: only {len(records)} of {_GENERATED_ROW_COUNT} rows could be "
            "generated from its vocabulary within its maximum length. Pass rows to verify the export on."
        )
    return _CheckedRows(records[:_GENERATED_ROW_COUNT], "generated rows", is_generated=True)


def _export_and_verify(
    options: ExportOptions,
    model: LoadedModel,
    checked: _CheckedRows,
    vocabulary: PrunedVocabulary | None,
    directory: Path,
) -> Manifest:
    from clozekit.pipelines.export_directory import write_export  # deferred until its extra is known to be installed

    task, backend, records = model.task, model.backend, checked.records
    assert isinstance(backend, TorchBackend)
    log.info(f"Running the original model on {len(records):,} rows.")
    # Warnings about built-in rows are not actionable.
    with suppress_logging() if options.dev is None else nullcontext():
        expected = _run_inference(task, backend, records)
    default_context, baseline_seconds = DeviceContext.from_options(DeviceOptions(device="cpu")), expected.seconds
    if default_context != backend.device_context:
        default_backend = TorchBackend(deepcopy(backend.network), default_context).freeze_network()
        baseline_seconds = _run_inference(task, default_backend, records).seconds
        del default_backend  # frees the copy of the weights before the export
    log.info("Exporting.")
    config, pruning_summary = None, {}
    if vocabulary:
        config, task = vocabulary.config, vocabulary.task
        prune_word_embeddings(backend.network, vocabulary.original_ids, config)
        backend = TorchBackend(backend.network, backend.device_context).freeze_network()
        model = replace(model, task=task, backend=backend)
        pruning_summary = {
            "original_vocab_size": vocabulary.original_task.tokenizer.vocab_size,
            "pruned_vocab_size": task.tokenizer.vocab_size,
            "retokenized_rows": _recompute_retokenized_logits(vocabulary, backend, records, expected.sampled_logits),
        }
    if options.int8:
        quantize_model(model)
    manifest = write_export(model, directory, options.int8, config)
    actual = _run_inference(task, OnnxBackend(directory / UNPADDED_GRAPH_FILE, options.threads), records)

    verification = {
        "checked_on": f"{len(records):,} {checked.description}",
        "agreement": task.compute_agreement(expected.predictions, actual.predictions),
        "output_error": compute_relative_error(
            np.concatenate(expected.sampled_logits), np.concatenate(actual.sampled_logits)
        ),
        "speed_up": round(baseline_seconds / actual.seconds, 2),
        "against": f"the original on {default_context}",
        **pruning_summary,
    }
    _validate_agreement(options, verification, checked, task.min_int8_agreement)
    if checked.is_generated and task.selects_by_logits:
        _validate_worst_case_agreement(options, task, expected, actual)
    assert manifest.export
    manifest.export.check, manifest.result = verification, manifest.result | verification
    manifest.base_model = get_base_model_name(options.model) or manifest.base_model
    write_model_card(manifest, task.tokenizer, directory)
    return manifest


def _recompute_retokenized_logits(
    vocabulary: PrunedVocabulary, backend: Backend, records: list[Record], sampled_logits: list[FloatArray]
) -> int:
    """Replace the `sampled_logits` of the records whose tokens changed, and return the number of those records.

    Logits are comparable only for the same tokens. The predictions of these records remain the unpruned model's.
    """
    with suppress_logging():
        indices = vocabulary.find_retokenized_indices(records)
        encoded_records = vocabulary.task.encode_records([records[index] for index in indices])
    for index, logits in iter_record_logits(backend, encoded_records):
        sampled_logits[indices[index]] = sample_logits(logits)
    return len(indices)


def _validate_agreement(
    options: ExportOptions, check: dict[str, Any], checked: _CheckedRows, min_int8_agreement: float
) -> None:
    min_agreement = min_int8_agreement if options.int8 or options.prune_vocabulary else _MIN_FP32_AGREEMENT
    max_error = _MAX_INT8_ERROR if options.int8 else _MAX_FP32_ERROR
    if options.min_agreement is None:
        # One changed prediction is tolerated, since it may be a near tie. The error of the logits is still bounded.
        enforced_agreement = min(min_agreement, 1 - 1 / len(checked.records))
    else:
        max_error = 1 if options.min_agreement < min_agreement else max_error
        min_agreement = enforced_agreement = options.min_agreement
    if check["output_error"] > max_error or check["agreement"] < enforced_agreement - 1e-9:
        remedy = _GENERATED_ROWS_REMEDY if checked.is_generated else "Omit --int8, or lower --min-agreement."
        remedy = remedy if options.int8 else "Accept a lower agreement with --min-agreement."
        if retokenized_count := check.get("retokenized_rows"):
            remedy = (
                f"Pruning changed the tokens of {retokenized_count:,} rows, so pass more text like them to "
                f"--prune-vocabulary. Otherwise: {remedy}"
            )
        raise ClozekitError(
            f"The export failed verification: on {check['checked_on']}, {check['agreement']:.1%} of its predictions "
            f"match the original's (minimum {min_agreement:.0%}), and the relative error of its logits is "
            f"{check['output_error']:.1%} (maximum {max_error:.0%}). {remedy}"
        )


def _validate_worst_case_agreement(
    options: ExportOptions, task: Task, expected: _InferenceResult, actual: _InferenceResult
) -> None:
    """Generated rows may all be far from a decision boundary that the user's rows are close to."""
    expected_logits, actual_logits = np.concatenate(expected.decision_logits), np.concatenate(actual.decision_logits)
    uses_softmax = bool(task.known_labels) and not task.is_multi_label
    agreement = estimate_worst_case_agreement(expected_logits, actual_logits, uses_softmax)
    min_agreement = task.min_int8_agreement if options.min_agreement is None else options.min_agreement
    if agreement < min_agreement:
        raise ClozekitError(
            "The export failed verification: its error is large relative to the variation of the logits between "
            f"generated rows, so as few as {agreement:.1%} of its predictions may match the original's (minimum "
            f"{min_agreement:.0%}). {_GENERATED_ROWS_REMEDY}"
        )


def _run_inference(task: Task, backend: Backend, records: Sequence[Record]) -> _InferenceResult:
    encoded_records = task.encode_records(records)
    list(iter_record_logits(backend, encoded_records[:8]))  # warms up the kernels
    start_time, sampled_logits, decision_logits, predictions = time.perf_counter(), {}, {}, {}
    for index, logits in iter_record_logits(backend, encoded_records):
        sampled_logits[index] = sample_logits(logits)
        if task.selects_by_logits:
            decision_logits[index] = logits[task.head]
        predictions[index] = task.decode_prediction(encoded_records[index], logits)
    seconds, indices = time.perf_counter() - start_time, range(len(records))
    return _InferenceResult(
        [sampled_logits[index] for index in indices],
        [decision_logits[index] for index in sorted(decision_logits)],
        [predictions[index] for index in indices],
        seconds,
    )
