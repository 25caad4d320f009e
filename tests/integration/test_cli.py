import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress

import pytest

import clozekit
from clozekit.commands.runner import CLI_COMMANDS
from clozekit.schemas import options
from clozekit.schemas.parsing import get_public_fields, parse_options


@pytest.mark.parametrize("command_name", CLI_COMMANDS)
def test_help_shows_every_option(run_cli, command_name):
    status, out, _ = run_cli(command_name, "--help")
    assert status == 0
    for name in [*get_public_fields(CLI_COMMANDS[command_name].options_type), "config"]:
        assert f"--{name.replace('_', '-')}" in out


def test_help_does_not_import_torch():
    process = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "clozekit", "--help"], capture_output=True, text=True
    )
    assert "finetune" in process.stdout
    assert not re.search(r"\| +(torch|numpy)$", process.stderr, re.MULTILINE)


@pytest.fixture
def finetune_command(pretrained_directory, train_csv, tmp_path):
    flags = ["--model", pretrained_directory, "--train", train_csv, "--out", tmp_path, "--steps", "9"]
    return [sys.executable, "-m", "clozekit", "finetune", "classify", *flags]


def test_results_go_to_stdout_and_progress_to_stderr(finetune_command):
    process = subprocess.run([*finetune_command, "--json"], capture_output=True, text=True)
    assert json.loads(process.stdout)["dev"]["rows"] == 12
    assert re.search(r"^training  100%  step 9  loss [\d.]+  [\d,]+ tokens/s", process.stderr, re.MULTILINE)
    assert "\x1b" not in process.stderr


def test_terminal_shows_a_progress_bar(finetune_command):
    controller_fd, terminal_fd = pty.openpty()
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    output = b""
    with subprocess.Popen(finetune_command, stderr=terminal_fd, env=environment):
        os.close(terminal_fd)
        with suppress(OSError):  # Linux raises EIO at the end of a terminal's output
            while chunk := os.read(controller_fd, 4096):
                output += chunk
    assert re.search(r"━.* 100%  step 9  loss .* tokens/s", output.decode())


def test_evaluate_and_predict_print_their_results(run_cli, classifier_directory, train_csv, tmp_path):
    status, out, _ = run_cli("evaluate", classifier_directory, train_csv, "--json")
    assert (status, json.loads(out)) == (0, clozekit.evaluate(classifier_directory, train_csv))
    assert re.search(r"rows +accuracy +macro_f1", run_cli("evaluate", classifier_directory, train_csv)[1])

    (tmp_path / "texts.txt").write_text("el pan, de arroz\n\nel gol de tenis\n")
    labels = [
        json.loads(line)["label"]
        for line in run_cli("predict", classifier_directory, tmp_path / "texts.txt")[1].splitlines()
    ]
    assert (len(labels), labels[0], labels[2]) == (3, "food", "sport")
    for text in ("el gol de tenis", "- el gol de tenis", '{"text": "el gol de tenis"}'):
        assert json.loads(run_cli("predict", classifier_directory, "--input", text)[1])["label"] == "sport"


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.toml", "\ufeffbatch-size = 5\nepochs = 9\nlr = 0.5"), ("a.json", '{"batch_size": 5, "epochs": 9, "lr": 0.5}')],
)
def test_flags_override_the_config(run_cli, name, content, pretrained_directory, train_csv, tmp_path):
    (tmp_path / name).write_text(content, encoding="utf-8")
    command = ["finetune", "classify", "--model", pretrained_directory, "--train", train_csv, "--out", tmp_path / "out"]
    assert run_cli(*command, "--config", tmp_path / name, "--lr", "0.001", "--steps", "2")[0] == 0
    settings = json.loads((tmp_path / "out/clozekit.json").read_text())["settings"]
    assert (settings["batch_size"], settings["lr"], settings["steps"]) == (5, 0.001, 2)


def test_config_can_set_required_options(run_cli, corpus_path, tmp_path):
    config = tmp_path / "a.json"
    config.write_text(
        json.dumps({"corpus": str(corpus_path), "out": str(tmp_path / "out"), "lowercase": True, "seed": 4})
    )
    assert run_cli("tokenizer", "--config", config, "--no-lowercase")[0] == 0
    assert "Lowercase" not in (tmp_path / "out/tokenizer.json").read_text(encoding="utf-8")
    assert parse_options(options.TokenizerOptions, {"config": config, "seed": 0}).seed == 0


FINETUNE = "finetune classify --out new/out --model {pretrained} "


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (FINETUNE + "--train absent.csv", "absent.csv: no such file"),
        (FINETUNE + "--train empty.txt", "empty.txt is empty"),
        (FINETUNE + "--train one.csv", "one.csv, line 2 .* two classes"),
        (FINETUNE + "--train two.csv --epochs 1", "No dev rows can be held out"),
        (FINETUNE + "--train sjis.txt", "sjis.txt, line 2: .*--encoding"),
        (FINETUNE + "--train {table} --dev one.csv", "one.csv, line 2: neither 'x' nor any other label"),
        (FINETUNE + "--train {table} --label topic", "'topic'.*The columns are 'text', 'label'"),
        (FINETUNE + "--train {table} --epoch 2", "--epochs"),
        (FINETUNE + "--train {table} --epochs 0", "--epochs cannot be 0"),
        (FINETUNE + "--train {table} --lr fast", "--lr"),
        (FINETUNE + "--train {table} --epochs 1 --steps 1", "pass only one"),
        (FINETUNE + "--train {table} --encoding klingon", "--encoding cannot be 'klingon'"),
        (FINETUNE + "--train {table} --config typo.toml", "typo.toml: unknown key 'batchsize'.*'batch_size'"),
        (FINETUNE + "--train {table} --config one.csv", "one.csv cannot be read.*line 1"),
        (FINETUNE + "--train {table} --max-length 999", "Use 48 or less"),
        (FINETUNE + "--train {table} --device cuda:99", "--device cpu"),
        (FINETUNE + "--train {table} --warmup 500 --steps 5", "--warmup"),
        (FINETUNE + "--train {table} --dev-fraction .6 --test-fraction .6", "must sum to less than 1"),
        (FINETUNE + "--train {table} --dev {table} --dev-fraction .2", "pass only one"),
        (FINETUNE + "--train=", "name is empty"),
        (FINETUNE + "--train {table} --dictionary naist", "--dictionary naist is not a mecab dictionary"),
        ("tokenizer {corpus}", "--out to train"),
        ("tokenizer {corpus} --out new/out --segmenter kiwi --dictionary ipadic", "is for mecab and sudachi"),
        (FINETUNE, "--train is missing"),
        ("finetune classify --out new/out --model . --train {table}", "is not a model"),
        ("finetune classify --out new/out --model ./absent --train {table}", "no such directory"),
        ("tokenizer empty.txt --out new/out", "empty.txt: no text"),
        ("tokenizer {corpus} --out new/out --vocab-size 9", "too small"),
        ("tokenizer {corpus} --out one.csv", "is a file"),
        ("tokenizer {corpus} --out . --overwrite", "did not create"),
        ("pretrain sjis.txt --out new/out", "sjis.txt, line 2: .*--encoding"),
        ("pretrain line.txt --out new/out", "one document"),
        ("pretrain one.csv --out new/out --pairs", "one.csv, line 2: expected 2"),
        ("pretrain {corpus} --out new/out --width 100 --heads 3", "does not split"),
        ("pretrain {corpus} --out new/out --tokenizer {pretrained} --vocab-size 500", "--vocab-size"),
        ("pretrain {corpus} --out new/out --model-config absent.json", "absent.json"),
        ("predict {pretrained} --input pan", r"Insert \[MASK\]"),
        ("predict {pretrained}", "FILE or --input"),
        ("evaluate {pretrained} {table}", "fine-tune it"),
    ],
)
def test_invalid_input_exits_with_status_2_and_writes_nothing(
    run_cli, command, message, pretrained_directory, train_csv, corpus_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    files = {"empty.txt": "\n", "one.csv": "text,label\na,x\nb,x\n", "two.csv": "text,label\na,x\nb,y\n"}
    files |= {"sjis.txt": "text,label\nガラス,x\n", "typo.toml": "batchsize = 3", "line.txt": "one line"}
    for name, content in files.items():
        (tmp_path / name).write_text(content, encoding="cp932")
    status, stdout, stderr = run_cli(
        *command.format(pretrained=pretrained_directory, table=train_csv, corpus=corpus_path).split()
    )
    assert (status, stdout) == (2, "")
    assert re.search(message, stderr)
    assert {path.name for path in tmp_path.iterdir()} == set(files)


def test_version_and_shell_completion(run_cli):
    from importlib.metadata import version

    from clozekit.cli.app import build_app

    assert run_cli("--version")[:2] == (0, f"{version('clozekit')}\n")
    assert all(word in build_app().generate_completion(shell="bash") for word in ("sweep", "--max-length"))


def test_quiet_hides_only_a_result_that_is_also_stored(run_cli, corpus_path, classifier_directory, train_csv, tmp_path):
    (tmp_path / "quiet.toml").write_text("quiet = true")
    command = ("tokenizer", corpus_path, "--out", tmp_path / "out")
    assert run_cli(*command, "--quiet") == run_cli(*command, "--config", tmp_path / "quiet.toml") == (0, "", "")
    assert "vocab size" in run_cli(*command, "--config", tmp_path / "quiet.toml", "--no-quiet")[1]
    assert json.loads(run_cli(*command, "--quiet", "--json")[1])["out"] == str(tmp_path / "out")
    assert "accuracy" in run_cli("evaluate", classifier_directory, train_csv, "--quiet")[1]


def test_run_without_a_recipe_lists_the_builtin_recipes(run_cli):
    status, stdout, _ = run_cli("run")
    assert status == 0
    assert [line.split()[0] for line in stdout.splitlines()] == [
        "bert",
        "glue",
        "japanese",
        "korean",
        "serving",
        "spanish",
    ]
    assert all(line.endswith(".") for line in stdout.splitlines())
