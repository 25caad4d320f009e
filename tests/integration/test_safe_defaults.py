"""Defaults that prevent silently wrong results and leaks of user data."""

import json
import subprocess
import sys

import numpy as np
import pytest
import transformers
from support.samples import generate_classification_rows, save_random_model

import clozekit


def update_json(path, **changes):
    stored = json.loads(path.read_bytes()) | changes
    path.write_text(json.dumps({key: value for key, value in stored.items() if value is not None}))


def test_generic_tokenizer_class_omits_segment_ids_by_default(tokenizer_directory, tmp_path):
    directory = save_random_model("bert", "classes", tokenizer_directory, tmp_path)
    update_json(directory / "tokenizer_config.json", tokenizer_class="TokenizersBackend", model_input_names=None)
    inputs = transformers.AutoTokenizer.from_pretrained(directory)("el gol", "la sopa", return_tensors="pt")
    expected = transformers.AutoModelForSequenceClassification.from_pretrained(directory)(**inputs)["logits"].softmax(
        -1
    )
    actual = clozekit.load(directory, precision="fp32").predict({"text": "el gol", "text2": "la sopa"})
    assert actual["score"] == pytest.approx(expected.max().item(), abs=1e-4)


@pytest.mark.parametrize(("head", "piece"), [("ForSequenceClassification", "ano"), ("ForMaskedLM", "año")])
def test_finetuned_model_keeps_its_accent_stripping(head, piece, tmp_path):
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "ano", "año", *(f"{letter}ñ" for letter in "bcdfghjklmpq")]
    (tmp_path / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    (tmp_path / "tokenizer_config.json").write_text('{"do_lower_case": true}')
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "bert", "architectures": [f"Bert{head}"]}))
    assert clozekit.load_tokenizer(tmp_path).encode_to_ids(["Año"]) == [[pieces.index(piece)]]


def test_sentence_embedding_model_keeps_its_pooling(tokenizer_directory, tmp_path):
    source = save_random_model("bert", "words", tokenizer_directory, tmp_path / "source")
    modules = [{"type": f"models.{name}"} for name in ("Transformer", "Pooling", "Normalize")]
    (source / "modules.json").write_text(json.dumps(modules))
    (source / "1_Pooling").mkdir()
    (source / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    pairs = [
        {"text": row["text"], "text2": "el gol", "score": index % 5}
        for index, row in enumerate(generate_classification_rows(30))
    ]
    clozekit.convert(source, out=tmp_path / "converted")
    clozekit.finetune("similarity", model=source, train=pairs, out=tmp_path / "tuned", siamese=True, steps=1, lr=1e-12)
    expected, *actual = (
        clozekit.load(tmp_path / name, embed=True, precision="fp32").predict("la sopa")["embedding"]
        for name in ("source", "converted", "tuned")
    )
    np.testing.assert_allclose(actual, [expected, expected], atol=1e-4)


def test_sweep_logs_each_finding_once_and_stores_no_path(pretrained_directory, train_csv, tmp_path, caplog):
    out, models = tmp_path / "out", [pretrained_directory, tmp_path / "mistyped"]
    test = [{"text": "el", "label": "food"}, {"text": "de", "label": "music"}]
    clozekit.sweep("classify", model=models, train=train_csv, test=test, out=out, steps=2, seeds=1, baselines=False)
    assert caplog.text.count("test rows have a label that is not in the training data") == 1
    assert all(str(tmp_path) not in (out / name).read_text("utf-8") for name in ("clozekit.json", "report.html"))


def test_git_ignores_the_stored_evaluation_rows(classifier_directory, tmp_path):
    git = ["git", f"--git-dir={tmp_path}", f"--work-tree={classifier_directory}"]
    subprocess.run([*git, "init"], capture_output=True, check=True)
    status_output = subprocess.check_output([*git, "status", "--short", "--untracked-files=all"], text=True)
    assert "model.safetensors" in status_output
    assert ".cache" not in status_output


def test_check_does_not_import_torch(pretrained_directory, train_csv):
    statement = f"clozekit.check('classify', model={str(pretrained_directory)!r}, train={str(train_csv)!r})"
    subprocess.run(
        [sys.executable, "-c", f"import sys, clozekit; {statement}; assert 'torch' not in sys.modules"], check=True
    )
