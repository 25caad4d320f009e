"""`clozekit predict`"""

import logging
import os
import re
import stat
import sys
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

from clozekit.data.input_rows import STDIN_PATHS
from clozekit.data.json_parsing import parse_json
from clozekit.errors import ClozekitError
from clozekit.inference.loading import load_model
from clozekit.inference.model import LoadedModel
from clozekit.reporting.predictions import write_predictions
from clozekit.reporting.progress import track_prediction_progress
from clozekit.schemas.options import PredictOptions
from clozekit.storage.atomic_write import write_atomically
from clozekit.storage.output_file import validate_output_file, validate_output_is_not_input
from clozekit.tasks.base import Prediction
from clozekit.text.file_discovery import get_source_paths

log = logging.getLogger(__name__)

_OUTPUT_SUFFIXES = (".jsonl", ".ndjson", ".csv")


def predict(options: PredictOptions, loaded_model: LoadedModel | None = None) -> list[Prediction] | dict[str, Any]:
    """Return the predictions or, with `out`, write them and return their count.

    With `out`, invalid rows raise ClozekitError after all rows have been written.
    """
    source = "-" if options.file is None else options.file
    if options.input is not None:
        source = [_parse_input_option(options.input)]
    elif options.file is None and stat.S_ISCHR(os.fstat(0).st_mode):  # a terminal or /dev/null
        raise ClozekitError("Pass a FILE or --input TEXT, or pipe texts to standard input.")
    if options.input_format and not _reads_stdin(options):
        raise ClozekitError("--input-format is for standard input. A file's format is detected automatically.")
    writes_file = options.out is not None and str(options.out) != "-"
    if options.out and writes_file:
        if options.out.exists() and _reads_stdin(options):
            validate_output_is_not_input(options.out, [0])
        input_paths = [path for path in get_source_paths(options.file) if path not in STDIN_PATHS]
        validate_output_file(options.out, options.overwrite, _OUTPUT_SUFFIXES, input_paths)
    model = loaded_model or load_model(options, embed=options.embed)
    model = model.with_top_k(options.top_k).with_explain(options.explain)
    counter = _ErrorCounter()
    blocks = map(counter.count_block, _iter_prediction_blocks(model, source, options))
    if options.out is None:
        predictions = [prediction for block in blocks for prediction in block]
        if counter.error_count:
            log.warning("%s", counter)
        return predictions
    is_csv = options.format == "csv" if options.format else options.out.suffix.lower() == ".csv"
    csv_fields = model.output_fields if is_csv else None
    with write_atomically(options.out) if writes_file else nullcontext(sys.stdout) as file:
        write_predictions(track_prediction_progress(blocks) if writes_file else blocks, file, csv_fields, writes_file)
    if counter.error_count:
        raise ClozekitError(str(counter))
    return {"out": str(options.out), "rows": counter.row_count}


def _reads_stdin(options: PredictOptions) -> bool:
    return options.input is None and (
        options.file is None or any(path in STDIN_PATHS for path in get_source_paths(options.file))
    )


def _iter_prediction_blocks(model: LoadedModel, source: Any, options: PredictOptions) -> Iterator[list[Prediction]]:
    reserved_names = {*model.task.output_schema.model_fields, *model.output_fields, "error", "line"}
    if options.id and options.id.strip() in reserved_names:
        raise ClozekitError(f"--id {options.id}: the predictions have a field of that name. Rename the column.")
    reader = model.build_reader(
        options.get_column_names(), encoding=options.encoding, id_column=options.id, stdin_format=options.input_format
    )
    remaining_count = options.limit or sys.maxsize
    for index, block in enumerate(reader.iter_blocks(source, strings_are_texts=options.input is not None)):
        predictions = model.predict_rows(block[:remaining_count])
        # If every row of the first block is invalid, the cause is the file or the options: report it once.
        if index == 0 and not _reads_stdin(options) and all("error" in prediction for prediction in predictions):
            raise ClozekitError(predictions[0]["error"])
        yield predictions
        remaining_count -= len(predictions)
        if not remaining_count:
            return


class _ErrorCounter:
    def __init__(self) -> None:
        self.row_count, self.error_count, self._first_error = 0, 0, ""

    def count_block(self, block: list[Prediction]) -> list[Prediction]:
        errors = [prediction["error"] for prediction in block if "error" in prediction]
        self.row_count += len(block)
        self.error_count += len(errors)
        self._first_error = self._first_error or next(iter(errors), "")
        return block

    def __str__(self) -> str:
        return f"{self.error_count:,} of {self.row_count:,} rows could not be predicted. The first: {self._first_error}"


def _parse_input_option(text: str) -> Any:
    """Return `text` as a row if it is a JSON object, and unchanged otherwise."""
    try:
        row = parse_json("--input", text, 1)
    except ClozekitError as error:
        if re.match(r'\s*\{\s*"\w+"\s*:', text):
            raise ClozekitError(f'{error} For a text that starts like JSON, pass {{"text": ...}}.') from None
        return text
    return row if isinstance(row, dict) else text
