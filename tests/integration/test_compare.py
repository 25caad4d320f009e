import csv
import gzip
import html
import json
import shutil

import pytest
from markdown_it import MarkdownIt
from support.samples import generate_classification_rows, generate_entity_rows, generate_qa_rows

import clozekit
from clozekit import ClozekitError
from clozekit.schemas.manifest import RESULTS_FILE

SCRIPT = "<script>alert(1)</script><img src=x onerror=alert(1)>"
LABELS = {"food": f"食べ物{SCRIPT}", "sport": "운동 $\\alpha$ | *b*", "weather": "=1+1"}
MODEL_NAME = "=SUM(1) <b>東京&한국 [a](b) $x$"
GAZETTEER_NAME = "지명<i>$_$.csv"


def generate_rows_with_markup(count, seed):
    rows = generate_classification_rows(count, seed)
    return [{"text": f"😀{SCRIPT} {row['text']}", "label": LABELS[row["label"]]} for row in rows]


@pytest.fixture(scope="module")
def runs_directory(pretrained_directory, tmp_path_factory):
    root = tmp_path_factory.mktemp("runs")
    options = {"model": shutil.copytree(pretrained_directory, root / MODEL_NAME), "epochs": 1}
    (root / GAZETTEER_NAME).write_text("name,type\n東京,place\n", encoding="utf-8")
    sizes = {"train": 40, "dev": 20, "test": 30}
    splits = {split: generate_rows_with_markup(sizes[split], seed) for seed, split in enumerate(sizes)}
    vary = {"entities": ["default", root / GAZETTEER_NAME], "max_length": [24, 48]}
    clozekit.sweep("classify", out=root / "topics", seeds=2, vary=vary, **splits, **options)
    for seed in (0, 1):
        clozekit.finetune("classify", out=root / f"untrained-{seed}", lr=1e-9, seed=seed, **splits, **options)
    other_splits = splits | {"test": generate_rows_with_markup(30, 3)}
    clozekit.finetune("classify", out=root / "other-rows", **other_splits, **options)
    qa_splits = {split: generate_qa_rows(30, seed, unanswerable_fraction=0.4) for seed, split in enumerate(sizes)}
    clozekit.finetune("qa", out=root / "qa", **qa_splits, **options)
    clozekit.finetune(
        "tag", out=root / "tag", train=generate_entity_rows(30), dev=generate_entity_rows(12, 1), **options
    )
    return root


@pytest.fixture
def output_directories(runs_directory):
    names = ("topics", "untrained-0", "untrained-1", "other-rows", "qa", "tag", MODEL_NAME)
    return [runs_directory / name for name in names]


def test_only_runs_with_the_same_rows_share_a_leaderboard(output_directories, tmp_path):
    leaderboards = clozekit.compare(output_directories, out=tmp_path / "report.csv")["tasks"]
    assert list(leaderboards) == ["topics", "classify", "qa", "tag"]
    seed_counts = {name: len(model["scores"]) for name, model in leaderboards["topics"]["models"].items()}
    baselines = ["TF-IDF SVM", "majority class", f"linear probe on {MODEL_NAME}"]
    assert seed_counts == {MODEL_NAME: 2, f"{MODEL_NAME} (untrained-0)": 2} | dict.fromkeys(baselines, 1)
    assert list(leaderboards["classify"]["models"]) == [MODEL_NAME]
    assert leaderboards["topics"]["verdict"].startswith("TF-IDF SVM has the highest score")
    # Two seeds with different scores cannot exclude a tie.
    tied_names = [name for name, model in leaderboards["topics"]["models"].items() if model["tied_with_best"]]
    assert {"TF-IDF SVM", MODEL_NAME} <= set(tied_names)
    assert "majority class" not in tied_names
    assert [leaderboard["split"] for leaderboard in leaderboards.values()] == ["test", "test", "test", "dev"]


def test_constant_prediction_run_is_flagged_and_included_in_the_mean(runs_directory, tmp_path):
    directory = shutil.copytree(runs_directory / "untrained-1", tmp_path / "collapsed")
    document = json.loads(gzip.decompress((directory / RESULTS_FILE).read_bytes()))
    document["entries"][0]["runs"][0] |= {"flags": ["one_answer"], "outcomes": [{"label": "=1+1", "score": 1}] * 30}
    document["entries"][0]["setup"] = "unique fingerprint"
    (directory / RESULTS_FILE).write_bytes(gzip.compress(json.dumps(document).encode()))
    result = clozekit.compare([directory, runs_directory / "topics"], out=tmp_path / "report.md")
    (leaderboard,) = result["tasks"].values()
    expected_accuracy = sum(row["label"] == "=1+1" for row in generate_rows_with_markup(30, 2)) / 30
    assert leaderboard["models"][MODEL_NAME]["mean"] == expected_accuracy
    assert "1 of 1 runs predicted the same value" in (tmp_path / "report.md").read_text()


def test_html_report_escapes_text_and_loads_no_other_resource(output_directories, tmp_path, open_browser_page):
    clozekit.compare(output_directories, out=tmp_path / "report.html")
    url = (tmp_path / "report.html").as_uri()
    with open_browser_page(url) as (page, browser_events):
        page.evaluate("document.querySelectorAll('details').forEach(element => element.open = true)")
        assert page.locator("script, img, i, body > b").count() == 0
        assert all(text in page.inner_text("#task-1") for text in [MODEL_NAME, *LABELS.values(), f"😀{SCRIPT}"])
        assert page.locator("#task-1 figure h4").all_inner_texts() == [
            *(f"Score by {x_label}" for x_label in ("learning rate", "maximum length", "entities", "throughput")),
            *("Learning curves", "Accuracy by coverage", "Coverage by minimum score"),
        ]
        assert any(text.endswith(GAZETTEER_NAME) for text in page.locator("svg text").all_text_contents())
        assert "The no-answer threshold" in page.inner_text("#task-3")
        assert page.locator("#task-4 mark").count() > 0
        assert page.locator("#pretraining svg").count() == 1
        for width in (1280, 360):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        table_overflows = "tables => tables.map(table => table.scrollWidth - table.clientWidth)"
        assert set(page.locator(".scroll:not(.confusion)").evaluate_all(table_overflows)) == {0}
        assert browser_events == [url]


def test_reports_name_the_saved_model_after_it_is_renamed(runs_directory, tmp_path):
    clozekit.compare([runs_directory / "untrained-0", runs_directory / "topics"], out=tmp_path / "report.md")
    introduction = MarkdownIt().render((tmp_path / "report.md").read_text().partition("|")[0])
    assert f"{MODEL_NAME} (topics), in {runs_directory / 'topics/best'}." in html.unescape(introduction)


def test_report_in_a_run_directory_quotes_no_rows(runs_directory, tmp_path):
    directory = shutil.copytree(runs_directory / "topics", tmp_path / "topics")
    clozekit.compare(directory, out=directory / "report.html")
    for sweep_directory in (runs_directory / "topics", directory):
        report = (sweep_directory / "report.html").read_text("utf-8")
        assert all(text in report for text in ("<code>topics/best</code>", "clozekit compare"))
        assert not any(text in report for text in ("😀", str(sweep_directory)))


def test_markdown_and_csv_reports_escape_text(output_directories, tmp_path):
    for filename in ("report.md", "report.csv"):
        clozekit.compare(output_directories, out=tmp_path / filename)
    tokens = MarkdownIt("commonmark").enable("table").parse((tmp_path / "report.md").read_text())
    inline_tokens = [child for token in tokens for child in token.children or ()]
    assert {token.type for token in inline_tokens} == {"text", "strong_open", "strong_close"}
    assert MODEL_NAME in [token.content for token in inline_tokens]
    with (tmp_path / "report.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert f"'{MODEL_NAME}" in [row["model"] for row in rows]
    assert not any(cell.startswith("=") for row in rows for cell in row.values())


def test_invalid_inputs_raise_and_write_nothing(runs_directory, tmp_path, tokenizer_directory, train_csv):
    def assert_compare_raises(message, directory, out=tmp_path / "report.html"):
        with pytest.raises(ClozekitError, match=message):
            clozekit.compare(directory, out=out)

    original_bytes = train_csv.read_bytes()
    assert_compare_raises("is not a clozekit report", runs_directory / "tag", train_csv)
    assert train_csv.read_bytes() == original_bytes
    assert_compare_raises("ends in .html", runs_directory / "tag", tmp_path / "report.pdf")
    assert_compare_raises("no such file", tmp_path / "missing")
    assert_compare_raises("contains no scores", tokenizer_directory)
    directory = shutil.copytree(runs_directory / "tag", tmp_path / "copy")
    (directory / RESULTS_FILE).write_bytes(gzip.compress(b'{"format_version": 3}'))
    assert_compare_raises("newer clozekit", directory)
    (directory / RESULTS_FILE).write_bytes(b"\x1f\x8b truncated")
    assert_compare_raises("is corrupt", directory)
    (directory / RESULTS_FILE).unlink()
    assert_compare_raises("is not uploaded with a model", directory)
    assert not (tmp_path / "report.html").exists()


@pytest.mark.parametrize("filename", ["report.md", "report.csv", "report.html"])
def test_existing_report_is_overwritten_and_skipped_by_a_glob(
    runs_directory, tmp_path, tokenizer_directory, run_cli, filename
):
    shutil.copytree(runs_directory / "tag", tmp_path / "tag")
    shutil.copytree(tokenizer_directory, tmp_path / "tokenizer")
    for _ in range(2):
        status, stdout, _ = run_cli("compare", tmp_path / "*", "--out", tmp_path / filename)
        assert (status, "dev f1" in stdout) == (0, True)


def test_default_output_is_report_html(runs_directory, tmp_path, monkeypatch, run_cli):
    monkeypatch.chdir(tmp_path)
    assert run_cli("compare", runs_directory / "tag")[0] == 0
    assert (tmp_path / "report.html").is_file()
