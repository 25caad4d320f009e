"""The typed Python functions: their signatures, their result types, and a loaded model's methods."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from support.result_assertions import assert_has_type
from support.samples import generate_classification_rows

import clozekit
from clozekit import ClozekitError
from clozekit.modeling.backend import TorchBackend
from clozekit.schemas import results


def test_mypy_accepts_a_valid_call_and_reports_each_mistake(tmp_path):
    statements = [
        'accuracy: float = finetune("classify", model="m", train="t", out="o", lr=1e-4)["dev"]["metrics"]["accuracy"]',
        'finetune("classify", batchsize=8)',
        'finetune("clasify")',
        'finetune("tag", epochs="3")',
        'finetune("tag")["devv"]',
    ]
    (tmp_path / "program.py").write_text("\n".join(["from clozekit import finetune", *statements]))
    # The implementation is skipped, since following it into torch would take a minute.
    modules = "clozekit.reporting.*,clozekit.tokens.*,clozekit.commands.load,clozekit.parallel,pydantic.*"
    (tmp_path / "mypy.ini").write_text(
        f"[mypy]\nfollow_imports = silent\nmypy_path = {Path(clozekit.__file__).parents[1]}\n"
        f"[mypy-{modules}]\nfollow_imports = skip\n"
    )
    output = subprocess.run([sys.executable, "-m", "mypy", "program.py"], cwd=tmp_path, capture_output=True, text=True)
    errors = [line for line in output.stdout.splitlines() if ": error:" in line]
    assert [int(line.split(":")[1]) for line in errors] == [3, 4, 5, 6], output.stdout
    assert 'did you mean "batch_size"' in output.stdout


def test_unknown_or_repeated_argument_is_a_user_error():
    with pytest.raises(ClozekitError, match="Did you mean 'batch_size'"):
        clozekit.finetune("classify", batchsize=8)
    with pytest.raises(ClozekitError, match="both by position and by name"):
        clozekit.finetune("classify", task="tag")


def test_results_have_their_declared_types(corpus_path, train_csv, classifier_directory, tmp_path):
    tokenizer, prepared, base, sweep = (tmp_path / name for name in ("tokenizer", "corpus", "base", "sweep"))
    assert_has_type(clozekit.tokenizer(corpus_path, out=tokenizer, vocab_size=400), results.TokenizerResult)
    assert_has_type(clozekit.prepare(corpus_path, tokenizer=tokenizer, out=prepared), results.PrepareResult)
    result = clozekit.pretrain(prepared, out=base, layers=1, width=32, max_length=64, steps=2)
    assert_has_type(result, results.PretrainResult)
    assert_has_type(clozekit.predict(base, input="el [MASK]"), list[results.Prediction])
    assert_has_type(clozekit.predict(base, train_csv, embed=True, out=tmp_path / "rows.jsonl"), results.PredictResult)
    assert_has_type(clozekit.convert(base, out=tmp_path / "converted"), results.ConvertResult)
    assert_has_type(clozekit.mine(train_csv, model=base, out=tmp_path / "pairs.jsonl"), results.MineResult)
    result = clozekit.sweep("classify", model=base, train=train_csv, out=sweep, steps=1, seeds=1)
    assert_has_type(result, results.SweepResult)
    assert_has_type(clozekit.compare([sweep, classifier_directory], out=tmp_path / "report.md"), results.CompareResult)
    assert_has_type(clozekit.export(sweep, out=tmp_path / "export"), results.ExportResult)


def test_top_k_applies_to_one_call(classifier_directory):
    model = clozekit.load(classifier_directory)
    assert model.predict("el pan", top_k=2) == clozekit.load(classifier_directory, top_k=2).predict("el pan")
    assert clozekit.predict(model, input="el pan", top_k=2) == [model.predict("el pan", top_k=2)]
    assert "candidates" not in model.predict("el pan")
    with pytest.raises(ClozekitError, match="cannot be 0"):
        model.predict("el pan", top_k=0)


@pytest.mark.parametrize(
    ("variant", "expected"), [("tag", ["food", "place", "sport"]), ("similarity", []), ("siamese", []), ("qa", [])]
)
def test_labels_are_the_predictable_classes(variant, expected, get_finetuned_directory, exported_directory):
    assert clozekit.load(get_finetuned_directory(variant)).labels == expected
    assert clozekit.load(exported_directory).labels == ["food", "sport", "weather"]


def test_evaluate_does_not_modify_a_loaded_model(classifier_directory):
    model = clozekit.load(classifier_directory)
    expected_spec = model.task.spec.model_copy()
    assert model.evaluate(generate_classification_rows(9), metric="macro_f1", limit=5)["rows"] == 5
    assert model.task.spec == expected_spec
    with pytest.raises(ClozekitError, match="'precision' is fixed once a model is loaded"):
        model.evaluate(generate_classification_rows(9), precision="fp32")
    with pytest.raises(ClozekitError, match="outputs embeddings"):
        clozekit.load(classifier_directory, embed=True).evaluate(generate_classification_rows(9))


def test_out_of_memory_message_names_only_options_of_the_command(classifier_directory, monkeypatch):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TorchBackend, "compute_logits", raise_out_of_memory)
    with pytest.raises(ClozekitError, match=r"ran out of memory\. Decrease --max-length, or"):
        clozekit.evaluate(classifier_directory, generate_classification_rows(4))
