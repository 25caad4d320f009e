"""Checks the manual against the product."""

import re
import runpy
import shlex
import shutil
import tomllib
from pathlib import Path

import pytest
from support.result_assertions import assert_close
from support.samples import generate_classification_rows, write_csv
from support.snippets import HAS_TRANSFORMERS_JS, run_javascript_snippet

import clozekit
from clozekit.cli.app import build_app

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def extract_code(page, language):
    return "".join(re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL))


def extract_commands(page):
    lines = [shlex.split(line, comments=True) for line in extract_code(page, "sh").replace("\\\n", "").splitlines()]
    return [arguments[arguments.index("clozekit") + 1 :] for arguments in lines if "clozekit" in arguments]


def test_generated_files_are_current():
    for path, generate in runpy.run_path(str(ROOT / "scripts/generate_api.py"))["GENERATORS"].items():
        assert generate() == path.read_text("utf-8"), f"run scripts/generate_api.py to update {path.name}"


def test_every_documented_command_parses():
    app, commands = build_app(), [arguments for page in PAGES for arguments in extract_commands(page)]
    assert len(commands) > 40
    for arguments in commands:
        app.parse_args(arguments, print_error=False, exit_on_error=False)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_extra_is_documented():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["optional-dependencies"]
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/installing.md").read_text("utf-8"), re.MULTILINE)
    assert set(re.findall(r"`(.*?)`", " ".join(rows))) == set(extras)


@pytest.mark.parametrize("page", [page for page in PAGES if extract_code(page, "python")], ids=lambda page: page.name)
def test_python_examples_run(
    page, pretrained_directory, classifier_directory, exported_directory, get_finetuned_directory, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    example = extract_code(page, "python")
    for name in ("runs/tokenizer", "runs/base"):
        shutil.copytree(pretrained_directory, name)
    if "finetune(" not in example:
        for name in ("runs/topics", "runs/era-int8"):
            shutil.copytree(classifier_directory, name)
    shutil.copytree(exported_directory, "runs/fast")
    for name, variant in {"runs/names": "tag", "runs/embedder": "siamese", "runs/ranker": "similarity"}.items():
        if name in example:
            shutil.copytree(get_finetuned_directory(variant), name)
    write_csv(tmp_path / "train.csv", generate_classification_rows(16))
    Path("rows.jsonl").write_text('{"text": "el pan"}\n')
    exec(example, {})


@pytest.mark.skipif(not HAS_TRANSFORMERS_JS, reason="`make test` installs it with npm")
def test_javascript_example_runs(exported_directory):
    example = extract_code(ROOT / "docs/deploying.md", "js").replace("./runs/fast", str(exported_directory))
    assert_close(
        run_javascript_snippet(example), clozekit.load(exported_directory).predict(["El partido acabó en empate."])
    )


def test_example_recipe_is_valid(corpus_path, tmp_path):
    (tmp_path / "recipe.toml").write_text(extract_code(ROOT / "docs/recipes.md", "toml"), encoding="utf-8")
    for name in ("corpus.txt", "topics.csv", "names.conll"):
        shutil.copy(corpus_path, tmp_path / name)
    plan = clozekit.run(tmp_path / "recipe.toml", profile="small", set={"data": str(tmp_path)}, dry_run=True)
    assert list(plan.values())[2:] == ["pretrain", "sweep", "compare"]


def test_readme_commands_run(corpus_path, pretrained_directory, tmp_path, monkeypatch, run_cli):
    """A local directory replaces the Hub model. `serve` is tested separately."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(corpus_path, "corpus.txt")
    shutil.copytree(pretrained_directory, "FacebookAI/xlm-roberta-base")
    write_csv(tmp_path / "train.csv", generate_classification_rows(40))
    write_csv(tmp_path / "test.csv", generate_classification_rows(20, 1))
    extra_arguments = {
        "pretrain": ["--size", "tiny"],
        "finetune": ["--epochs", 4],
        "sweep": ["--epochs", 4, "--seeds", 1],
    }
    for arguments in extract_commands(PAGES[0]):
        if arguments[0] != "serve":
            status, _, stderr = run_cli(*arguments, *extra_arguments.get(arguments[0], []))
            assert status == 0, stderr
    assert (tmp_path / "runs/fast/onnx/model.onnx").is_file()
