"""`clozekit evaluate`"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from clozekit.batching.corpus_subset import CorpusSubset
from clozekit.data.columns import ColumnSelection
from clozekit.data.corpus_rows import is_labelled_table
from clozekit.data.reader import load_records
from clozekit.data.splits import sample_records, select_split
from clozekit.errors import ClozekitError
from clozekit.inference.language_model_metrics import LanguageModelEvaluator
from clozekit.inference.loading import load_model
from clozekit.inference.model import LoadedModel
from clozekit.inference.predictor import iter_record_outputs
from clozekit.pipelines.corpus_source import CorpusRequirements, CorpusSource
from clozekit.reporting.run_warnings import log_findings
from clozekit.schemas.options import EvaluateOptions
from clozekit.tasks.diagnostics import diagnose_evaluation_data
from clozekit.text.file_discovery import get_source_paths


def evaluate(options: EvaluateOptions, loaded_model: LoadedModel | None = None) -> dict[str, Any]:
    model = loaded_model or load_model(options)
    task = model.task
    if task.is_pretraining:
        return _evaluate_language_model(options, model)
    if not task.metric_names:
        raise ClozekitError(f"{options.model} outputs embeddings, which have no metric. Load it without embed.")
    selection = ColumnSelection(
        options.get_column_names(), model.columns, multi_label=task.is_multi_label, model_labels=task.known_labels
    )
    records = load_records(task.record_schema, options.file, options.encoding, selection).rows
    records = select_split(records, options.part or "test", is_required=bool(options.part))
    task.validate_gold(records)
    task = task.with_metric(options.metric, records)
    encoded_records = task.encode_records(sample_records(records, options.limit, options.seed))
    log_findings(diagnose_evaluation_data(task, encoded_records))
    report = task.compute_metrics(iter_record_outputs(model.backend, encoded_records))
    return {"rows": len(encoded_records), "metrics": report.metrics, **report.details}


def _evaluate_language_model(options: EvaluateOptions, model: LoadedModel) -> dict[str, Any]:
    task, paths = model.task, get_source_paths(options.file)
    has_pairs = task.spec.holds_pairs if options.pairs is None else options.pairs
    has_labels = not has_pairs and any(is_labelled_table(Path(path), options.encoding) for path in paths)
    if not paths or options.get_column_names() or has_labels:
        raise ClozekitError(
            f"{options.model} is a masked language model, which is evaluated on text files. For labelled data, "
            "fine-tune it first."
        )
    source = CorpusSource(paths, options.encoding, options.threads, options.limit, has_pairs)
    requirements = CorpusRequirements(task.tokenizer, linker=task.linker)
    with TemporaryDirectory(ignore_cleanup_errors=True) as temporary_directory:
        cache_directory = Path(temporary_directory, "text")
        source.ensure_prepared(requirements, cache_directory)
        corpus = CorpusSubset.from_corpus(source.open_prepared_corpus(requirements, cache_directory), options.limit)
        evaluator = LanguageModelEvaluator(corpus, task.spec, task.tokenizer, bool(task.linker))
        return {"rows": len(corpus), "metrics": evaluator.compute_metrics(evaluator.compute_loss_totals(model.backend))}
