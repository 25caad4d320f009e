"""`clozekit mine`"""

from collections.abc import Sequence
from typing import Any

from threadpoolctl import threadpool_limits

from clozekit.arrays import FloatArray
from clozekit.data.columns import ColumnSelection
from clozekit.data.parsers.scores import TEXT_SCHEMA
from clozekit.data.reader import load_records
from clozekit.data.splits import sample_records, select_split
from clozekit.inference.embedding import embed_texts
from clozekit.inference.loading import load_model
from clozekit.mining.pair_writer import PAIR_FILE_SUFFIXES, validate_pairs_writable, write_pairs
from clozekit.mining.pairs import filter_minable_records, mine_hard_pairs
from clozekit.reporting.progress import track_progress
from clozekit.schemas.options import MineOptions
from clozekit.storage.hub import resolve_model_path
from clozekit.storage.model_files import list_model_files
from clozekit.storage.output_file import validate_output_file, validate_output_is_not_input
from clozekit.text.file_discovery import get_source_paths


def mine(options: MineOptions) -> dict[str, Any]:
    validate_output_file(options.out, options.overwrite, PAIR_FILE_SUFFIXES, get_source_paths(options.file))
    if options.out.exists():
        validate_output_is_not_input(options.out, list_model_files(resolve_model_path(options.model)))
    all_records = load_records(
        TEXT_SCHEMA, options.file, options.encoding, ColumnSelection(options.get_column_names())
    ).rows
    records = sample_records(select_split(all_records, "train"), options.limit, options.seed)
    validate_pairs_writable(records, options.out)
    minable_records = filter_minable_records(records)
    model = load_model(options, embed=True)

    def embed_with_progress(texts: Sequence[str]) -> FloatArray:
        return embed_texts(model, texts, lambda outputs: track_progress(outputs, "embedding", "texts", len(texts)))

    with threadpool_limits(options.threads, user_api="blas"):
        pairs = mine_hard_pairs(minable_records, embed_with_progress, options.top_k, options.count)
    write_pairs(pairs.rows, options.out)
    return {
        "out": str(options.out),
        "rows": len(records),
        "rows_left_out": len(records) - len(minable_records),
        "texts": pairs.text_count,
        "pairs": len(pairs.rows),
        "labelled_pairs": sum(row["label"] is not None for row in pairs.rows),
    }
