"""Calibrates a model on built-in and generated rows, and quantizes it. No row of the user affects the result."""

from itertools import chain

from clozekit.batching.pretraining_dataset import MLM_HEAD
from clozekit.inference.model import LoadedModel
from clozekit.inference.predictor import iter_record_logits, try_encode_records
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.encoder import split_qkv_projections
from clozekit.modeling.int8 import collect_input_statistics, quantize_character_features, quantize_encoder
from clozekit.reporting.logging_config import suppress_logging
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord
from clozekit.tasks.common.generated_records import generate_records

_GENERATED_ROW_COUNT, _CALIBRATION_SEED = 32, 20_000


def encode_built_in_records(model: LoadedModel) -> list[EncodedRecord]:
    """Encode the task's example rows, except those that it rejects at a short `max_length`."""
    task = model.task
    blocks = model.build_reader(use_default_names=True).iter_blocks(task.build_example_rows(model.columns))
    records = [row.record for row in chain.from_iterable(blocks) if isinstance(row.record, Record)]
    with suppress_logging():
        results = try_encode_records(task, records)
        return [result for result in results if isinstance(result, EncodedRecord)] or task.encode_records(
            [task.probe_record]
        )


def quantize_model(model: LoadedModel) -> None:
    """Quantize an fp32 model on a CPU in place. Afterwards it cannot run, and can only be passed to `write_export`."""
    backend = model.backend
    assert isinstance(backend, TorchBackend)
    network, encoder, encoded_records = (
        backend.network,
        backend.network.get_encoder(),
        _encode_calibration_records(model),
    )
    split_qkv_projections(encoder)
    statistics = collect_input_statistics(
        encoder, network.config.hidden_size, lambda: list(iter_record_logits(backend, encoded_records))
    )
    quantize_encoder(encoder, None if MLM_HEAD in model.task.heads else network.get_word_embeddings(), statistics)
    quantize_character_features(network.heads)


def _encode_calibration_records(model: LoadedModel) -> list[EncodedRecord]:
    task, built_in = model.task, encode_built_in_records(model)
    examples = [encoded.record for encoded in built_in]
    records = generate_records(examples, task.tokenizer, _GENERATED_ROW_COUNT, _CALIBRATION_SEED)
    # One long text covers the later positions.
    records.append(examples[0]._replace(text=" ".join(record.text for record in [*examples, *records])))
    with suppress_logging():
        results = try_encode_records(task, task.prepare_export_records(records, _CALIBRATION_SEED))
    return [*built_in, *(result for result in results if isinstance(result, EncodedRecord))]
