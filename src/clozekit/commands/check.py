"""`clozekit check`"""

from typing import Any

from clozekit.pipelines.finetuning_data import build_data_task, encode_data, open_base_model, read_finetune_data
from clozekit.pipelines.label_errors import assess_labels, validate_label_errors_path
from clozekit.reporting.label_errors import render_label_errors
from clozekit.schemas.options import CheckOptions
from clozekit.storage.atomic_write import write_atomically
from clozekit.tasks.label_errors.interface import LIKELY_ERROR_SCORE


def check(options: CheckOptions) -> dict[str, Any]:
    if options.label_errors:
        validate_label_errors_path(options.label_errors, options)
    data = read_finetune_data(options, may_omit_dev=True).without_dev()
    base_model = open_base_model(options, with_weights=False)
    task, splits, findings, _ = encode_data(options, data, build_data_task(options, data, base_model))
    row_counts = {f"{name}_rows": len(records) for name, records in splits.items()}
    result = row_counts | {"max_length": task.spec.max_length, "findings": findings}
    if not options.label_errors:
        return result
    assessments = assess_labels(options, task, data.source_records)
    with write_atomically(options.label_errors) as file:
        file.write(render_label_errors(data.source_records, assessments))
    error_count = sum(assessment.score >= LIKELY_ERROR_SCORE for assessment in assessments)
    return result | {"label_errors": str(options.label_errors), "likely_label_errors": error_count}
