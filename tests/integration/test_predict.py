import csv
import gzip
import io
import json
import subprocess
import sys

import pandas
import pytest
from support.samples import generate_classification_rows, write_csv
from support.task_rows import TASK_VARIANTS

import clozekit
from clozekit import ClozekitError
from clozekit.data import input_rows

ROWS = [{"ID": f"0{index}", "text": row["text"]} for index, row in enumerate(generate_classification_rows(30, 4))]


def parse_json_lines(stdout):
    return [json.loads(line) for line in stdout.splitlines()]


def start_predict(model, *arguments, **popen_options):
    command = [sys.executable, "-m", "clozekit", "predict", model, *arguments]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **popen_options
    )


def test_all_input_formats_give_the_same_predictions_and_ids(classifier_directory, tmp_path, run_cli, monkeypatch):
    monkeypatch.setattr(input_rows, "_BLOCK_ROWS", 7)
    model = clozekit.load(classifier_directory)
    expected = model.predict(ROWS)
    assert [list(prediction) for prediction in expected] == [["ID", "label", "score"]] * 30
    assert [prediction["ID"] for prediction in expected] == [row["ID"] for row in ROWS]
    assert [prediction["label"] for prediction in expected] == [model.predict(row["text"])["label"] for row in ROWS]
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("".join(json.dumps(row) + "\n" for row in ROWS).encode()))
    (tmp_path / "a.json").write_text(json.dumps(ROWS, indent=1))
    for path in (write_csv(tmp_path / "a.csv", ROWS), tmp_path / "a.jsonl.gz", tmp_path / "a.json"):
        assert parse_json_lines(run_cli("predict", classifier_directory, path)[1]) == expected
    assert model.predict(pandas.DataFrame(ROWS)) == list(model.stream(iter(ROWS))) == expected
    assert clozekit.predict(classifier_directory, [{"text": "pan", "key": 7}], id="key")[0]["key"] == 7


@pytest.mark.parametrize(
    ("name", "contents", "error_lines"),
    [
        (
            "a.jsonl",
            b'{"text": "a"}\n{"text": \n\n{"id": 4}\n{"text": null}\n7\n{"text": "\\ud800"}\n{"text": "b"}',
            [2, 4, 5, 6, 7],
        ),
        ("a.csv", b'id,text\n1,a\n2,x,y\n3,"open\n4,b\n5,"x"y\n6,\xff\n', [3, 4, 6, 7]),
        ("a.tsv", b'id\ttext\n1\t"a" b\n2\n3\tb"\n', [3]),
        ("a.txt", b"a\n\xff\xfe\nb\n", [2]),
    ],
)
def test_invalid_row_is_reported_in_input_order(classifier_directory, tmp_path, run_cli, name, contents, error_lines):
    (tmp_path / name).write_bytes(contents)
    status, stdout, stderr = run_cli("predict", classifier_directory, tmp_path / name)
    predictions = parse_json_lines(stdout)
    assert [prediction["line"] for prediction in predictions if "error" in prediction] == error_lines
    assert all(
        f"line {prediction['line']}:" in prediction["error"] for prediction in predictions if "error" in prediction
    )
    assert sum("label" in prediction for prediction in predictions) == 2 == len(predictions) - len(error_lines)
    assert (status, f"{len(error_lines)} of {len(predictions)} rows" in stderr) == (2, True)
    assert clozekit.predict(classifier_directory, tmp_path / name) == predictions
    with pytest.raises(ClozekitError, match=f"line {error_lines[0]}"):
        clozekit.load(classifier_directory).predict(tmp_path / name)


def test_row_that_the_task_rejects_keeps_its_id(pretrained_directory):
    predictions = clozekit.predict(pretrained_directory, [{"id": 1, "text": "el [MASK]"}, {"id": 2, "text": "no mask"}])
    assert (list(predictions[0]), list(predictions[1])) == (["id", "candidates"], ["id", "error"])


def test_tuple_input_matches_the_stored_pair_columns(pretrained_directory, tmp_path):
    rows = [row | {"title": "el año"} for row in generate_classification_rows(30)]
    clozekit.finetune(
        "classify", model=pretrained_directory, train=rows, text="title", text2="text", out=tmp_path, epochs=1
    )
    model = clozekit.load(tmp_path)
    assert model.predict([("el año", "pan")]) == model.predict([{"title": "el año", "text": "pan"}])
    assert model.predict(iter([])) == []


def test_utf_16_requires_the_encoding_option(classifier_directory, tmp_path):
    (tmp_path / "a.txt").write_text("pan\n東京\ngol\n", encoding="utf-16")
    with pytest.raises(ClozekitError, match="--encoding"):
        clozekit.predict(classifier_directory, tmp_path / "a.txt")
    assert len(clozekit.predict(classifier_directory, tmp_path / "a.txt", encoding="utf-16")) == 3


def test_entirely_invalid_file_raises_a_single_error(classifier_directory, tmp_path, run_cli):
    files = {
        "a.csv": b"x,y\n1,2\n",
        "b.jsonl": b'{"x": 1}\n{"x": 2}\n',
        "c.txt": "東京\n大阪\n".encode("cp932"),
        "d.txt": b"",
    }
    for (name, contents), cause in zip(files.items(), ["--text", "--text", "--encoding", "empty"], strict=True):
        (tmp_path / name).write_bytes(contents)
        status, stdout, stderr = run_cli(
            "predict", classifier_directory, tmp_path / name, "--out", tmp_path / "out.csv"
        )
        assert (status, stdout, cause in stderr) == (2, "", True)
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("variant", TASK_VARIANTS)
def test_prediction_for_an_empty_text_matches_the_output_schema(get_finetuned_directory, variant):
    model = clozekit.load(get_finetuned_directory(variant))
    empty_row = {"qa": {"question": "", "context": ""}, "similarity": {"text": "", "text2": ""}}.get(
        variant, {"text": ""}
    )
    rows = TASK_VARIANTS[variant][1](3, 0) + (
        [] if variant in ("relation", "multiple-choice", "retrieve") else [empty_row]
    )
    for prediction in model.predict(rows):
        assert model.task.output_schema.model_validate(prediction).model_dump(exclude_unset=True) == prediction


def test_csv_output_escapes_formulas_and_reports_errors(get_finetuned_directory, tmp_path, run_cli):
    rows = [{"id": "=1+1", "text": "el pan"}, {"id": "b", "text": None}, {"id": "-3", "text": "gol"}]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    command = ("predict", get_finetuned_directory("tag"), tmp_path / "in.jsonl", "--out", tmp_path / "out.csv")
    assert run_cli(*command)[:2] == (2, "")
    csv_text = (tmp_path / "out.csv").read_text("utf-8-sig")
    first, second, third = csv.DictReader(io.StringIO(csv_text))
    assert (first["id"], third["id"], first["error"]) == ("'=1+1", "-3", "")
    assert json.loads(first["entities"])[0]["text"] == "pan"
    assert "line 2" in second["error"]
    assert run_cli(*command[:3], "--format", "csv")[1] == csv_text
    assert "--overwrite" in run_cli(*command)[2]
    assert "also an input of this run" in run_cli(*command[:4], command[2], "--overwrite")[2]


def test_out_cannot_overwrite_the_stdin_file(exported_directory, tmp_path):
    path = tmp_path / "in.jsonl"
    path.write_text('{"text": "el pan"}\n')
    command = [sys.executable, "-m", "clozekit", "predict", exported_directory, "--out", path, "--overwrite"]
    with path.open() as file:
        process = subprocess.run(command, stdin=file, capture_output=True, text=True, check=False)
    assert "also an input of this run" in process.stderr
    assert path.read_text() == '{"text": "el pan"}\n'


def test_stdin_is_predicted_line_by_line(exported_directory):
    with start_predict(exported_directory, text=True, encoding="utf-8") as process:
        for text, label in (("el pan de arroz.", "food"), ("el gol de 野球.", "sport")):
            print(text, file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["label"] == label
        assert process.communicate() == ("", "")
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("stdin", "expected_ids"),
    [
        (b'\xef\xbb\xbfid;text\r\n1;"a\r\nb"\r\n2;c\r\n', ["1", "2"]),
        (b'{"id": 1, "text": "a"}\n{"id": 2, "text": "b"}', [1, 2]),
        (b"Nice text, good review\n\n[MASK] b\n", [None] * 3),
        (b"", []),
        (b"id, text,How did you hear about us\n7,a,b\n", ["7"]),
        (b'text\n"a, b"\nc\n', [None] * 2),
        (b'{"id": 1,\n{"id": 2, "text": "b"}', [None, 2]),
        pytest.param(
            b'id\ttext\n0\t"a"\n' + b"0\ta\n" * 1200 + b'1\t"b\n2\tc\n3\td"\n',
            ["0"] * 1201 + list("123"),
            id="unclosed-quote-after-detection",
        ),
    ],
)
def test_stdin_format_is_detected_from_the_first_lines(exported_directory, stdin, expected_ids):
    with start_predict(exported_directory, "-") as process:
        assert [prediction.get("id") for prediction in parse_json_lines(process.communicate(stdin)[0])] == expected_ids


def test_closed_stdout_exits_without_an_error(exported_directory, tmp_path):
    (tmp_path / "many.txt").write_text("el pan\n" * 50_000)
    with start_predict(exported_directory, tmp_path / "many.txt") as process:
        process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)


def test_single_text_model_rejects_a_pair(classifier_directory):
    with pytest.raises(ClozekitError, match="expects one text, but this row is a pair"):
        clozekit.load(classifier_directory).predict([("el pan", "el gol")])
