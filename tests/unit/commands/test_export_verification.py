import numpy as np
import pytest

import clozekit
from clozekit import ClozekitError
from clozekit.commands.export import _CheckedRows, _generate_rows, _validate_agreement
from clozekit.inference.agreement import estimate_worst_case_agreement
from clozekit.pipelines.quantization import encode_built_in_records
from clozekit.schemas.options import ExportOptions
from clozekit.schemas.records import Record, Span
from clozekit.tasks.common.generated_records import generate_records

ROWS = _CheckedRows([Record("el pan")] * 300, "rows")


@pytest.mark.parametrize("dev", [None, "dev.csv"])
def test_minimum_agreement_does_not_depend_on_dev(dev):
    check = {"checked_on": "300 rows", "agreement": 0.94, "output_error": 0.1}
    with pytest.raises(ClozekitError, match="minimum 95%"):
        _validate_agreement(ExportOptions(model="model", out="out", int8=True, dev=dev), check, ROWS, 0.95)


def test_only_a_lower_min_agreement_raises_the_maximum_error():
    check = {"checked_on": "300 rows", "agreement": 1, "output_error": 0.5}
    _validate_agreement(ExportOptions(model="model", out="out", int8=True, min_agreement=0.9), check, ROWS, 0.95)
    with pytest.raises(ClozekitError, match="maximum 20%"):
        _validate_agreement(ExportOptions(model="model", out="out", int8=True, min_agreement=0.99), check, ROWS, 0.95)


@pytest.mark.parametrize("noise_scale", [0.02, 0.2, 1])
def test_worst_case_agreement_equals_that_at_a_boundary_through_the_mean(noise_scale):
    rng = np.random.default_rng(0)
    expected = rng.normal(size=(20_000, 2))
    actual = expected + noise_scale * rng.normal(size=expected.shape)
    agreement = np.mean(expected.argmax(axis=1) == actual.argmax(axis=1))
    offsets = [50, 0] + 10 * rng.normal(size=(len(expected), 1))  # every row now has the first label
    estimate = estimate_worst_case_agreement(expected + offsets, actual + offsets, uses_softmax=True)
    assert estimate == pytest.approx(agreement, abs=0.01)


@pytest.mark.parametrize(
    "example",
    [
        Record("el pan"),
        Record("el pan", "el gol"),
        Record("el pan", question="de hoy"),
        Record("el pan", arguments=(Span(0, 2), Span(3, 6))),
    ],
)
def test_generated_records_are_distinct_and_have_the_fields_of_the_example(example, tokenizer_directory):
    tokenizer = clozekit.load_tokenizer(tokenizer_directory)
    records = generate_records([example], tokenizer, 100, seed=0)
    assert len({record.text for record in records}) > 95
    for record in records:
        assert list(map(bool, record)) == list(map(bool, example))
        assert all(record.text[start:end].isalnum() for start, end, _ in record.arguments or ())


def test_int8_requires_dev_if_few_generated_rows_fit_the_maximum_length(pretrained_directory):
    model = clozekit.load(pretrained_directory)
    examples = [encoded.record for encoded in encode_built_in_records(model)]
    with pytest.raises(ClozekitError, match="--int8 requires --dev"):
        _generate_rows(ExportOptions(model="model", out="out"), model.task.with_spec(max_length=3), examples)
