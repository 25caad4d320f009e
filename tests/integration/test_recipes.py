import json
from pathlib import Path

import pytest
from support.distillation import use_small_distillation
from support.samples import generate_classification_rows, write_csv

import clozekit
from clozekit import ClozekitError
from clozekit.commands import recipe_plan
from clozekit.pipelines.finetuning_data import read_finetune_data
from clozekit.schemas import options, recipes

BUILTIN_RECIPES = sorted(recipes.BUILTIN_RECIPE_DIRECTORY.glob("*.toml"))
RECIPE = """
[values]
rate = 1e-3
[defaults.pretrain]
layers = 1
width = 64
max-length = 32
epochs = 50
[steps]
words = { verb = "tokenizer", corpus = "${corpus}", vocab-size = 300 }
base = { verb = "pretrain", corpus = "${corpus}", tokenizer = "${words}", steps = 3 }
topics = { verb = "finetune", task = "classify", model = "${base}", train = "${table}", epochs = 1, lr = "${rate}" }
score = { verb = "evaluate", model = "${topics}", file = "${table}" }
answer = { verb = "predict", model = "${topics}", input = "$${rate} pan" }
answers = { verb = "predict", model = "${topics}", file = "${table}", out = "${here}/answers.csv" }
report = { verb = "compare", out = "${here}/report.md" }
[profiles.short]
skip = ["answer", "answers", "report"]
steps.topics = { steps = 2 }
"""


@pytest.fixture
def recipe(tmp_path, corpus_path, train_csv):
    def write_recipe(old="", new=""):
        text = RECIPE.replace("[values]", f"[values]\ncorpus = '{corpus_path}'\ntable = '{train_csv}'").replace(
            old, new
        )
        (tmp_path / "recipe.toml").write_text(text, encoding="utf-8")
        return tmp_path / "recipe.toml"

    return write_recipe


def test_steps_use_earlier_outputs_and_are_cached(recipe, tmp_path, run_cli, train_csv, caplog):
    out, command = tmp_path / "out", ("run", recipe(), "--out", tmp_path / "out")
    status, stdout, _ = run_cli(*command, "--json")
    steps = json.loads(stdout)["steps"]
    assert (status, steps["base"]["steps"]) == (0, 3)
    assert steps["score"] == clozekit.evaluate(out / "topics", train_csv)
    assert steps["answer"] == [clozekit.load(out / "topics").predict("${rate} pan")]
    assert "Pretraining" in (tmp_path / "report.md").read_text()
    assert "[score]" in run_cli(*command)[1]
    assert caplog.text.count("nothing to do") == 6

    status, _, stderr = run_cli(*command, "--set", "rate=2e-3")
    assert (status, "step topics" in stderr, "--overwrite" in stderr) == (2, True, True)
    caplog.clear()
    _, stdout, _ = run_cli(*command, "--set", "rate=2e-3", "--overwrite", "--json")
    assert caplog.text.count("nothing to do") == 2
    assert json.loads(stdout)["steps"]["score"] != steps["score"]

    short = clozekit.run(recipe(), out=out, profile="short", overwrite=True)["steps"]
    assert (list(short), short["topics"]["steps"]) == (["words", "base", "topics", "score"], 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("[values]", "[value]", "unknown key 'value' in the recipe. Did you mean 'values'"),
        ("epochs = 1,", "epoch = 1,", "step topics: Unknown option 'epoch'. Did you mean 'epochs'"),
        ("epochs = 1,", "metric = 'pearson',", "step topics: --metric cannot be 'pearson'"),
        ("epochs = 1,", "epochs = 0,", "step topics: --epochs cannot be 0"),
        ('"evaluate"', '"evalute"', "step score: .* Did you mean 'evaluate'"),
        ('file = "${table}"', 'file = "missing.csv"', "step score: missing.csv: no such file"),
        ('model = "${base}"', 'model = "${here}/missing"', "step topics: .*missing: no such directory"),
        ('model = "${base}"', 'model = "${bas}"', r"\$\{bas\} is undefined. Did you mean 'base'"),
        ('"${words}"', '"${topics}"', r"step base: \$\{topics\} is undefined"),
        ('model = "${topics}", input', 'model = "${score}", input', "is undefined"),
        (
            'model = "${base}"',
            'model = "${words}"',
            "references step 'words', which outputs a tokenizer; expected a model",
        ),
        ("rate = 1e-3", "rate = '${rate}'", "is undefined"),
        ('"finetune"', '"sweep", vary = { colour = [1, 2] }', "--vary colour: finetune has no such option"),
        ("[defaults.pretrain]", "[defaults.pretrian]", "unknown key 'pretrian' in defaults"),
        ("steps.topics", "steps.topic", "unknown key 'topic' in profiles.short.steps"),
        ("score =", '"../score" =', "is not a valid step name"),
        ("report.md", "report.pdf", "step report: .* is not a report path"),
        ("[steps]", "[steps", "cannot be read"),
    ],
)
def test_invalid_recipe_is_rejected_before_any_step(recipe, tmp_path, old, new, message):
    with pytest.raises(ClozekitError, match=message):
        clozekit.run(recipe(old, new), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_unknown_profiles_and_values_are_rejected(recipe):
    with pytest.raises(ClozekitError, match="Choose 'full', 'short'"):
        clozekit.run(recipe(), profile="small")
    with pytest.raises(ClozekitError, match="Did you mean 'rate'"):
        clozekit.run(recipe(), set={"rat": 1})


@pytest.mark.parametrize(
    "path", [path for path in BUILTIN_RECIPES if path.stem != "serving"], ids=lambda path: path.stem
)
def test_small_profiles_find_their_data(path, data_directory):
    plan = clozekit.run(path.stem, profile="small", set={"data": str(data_directory)}, dry_run=True)
    assert plan["step report"] == "compare"


def test_serving_recipe_exports_a_distilled_model_in_int8(pretrained_directory, train_csv, tmp_path, monkeypatch):
    use_small_distillation(monkeypatch)
    values = {"train": str(train_csv), "model": str(pretrained_directory), "speedup": 2}
    steps = clozekit.run("serving", profile="small", set=values, out=tmp_path)["steps"]
    assert steps["student"]["comparison"]["teacher"]["score"] == steps["teacher"]["test"]["metrics"]["accuracy"]
    model = clozekit.load(tmp_path / "export")
    assert model.manifest.export.int8
    assert model.predict("el gol de hoy tenis")["label"] == "sport"


def test_file_takes_precedence_over_a_builtin_recipe(recipe, corpus_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("bert").mkdir()
    plan = clozekit.run("bert", set={"corpus": str(corpus_path)}, dry_run=True)
    assert (Path(plan["recipe"]), Path(plan["out"])) == (BUILTIN_RECIPES[0], Path("runs/bert-full"))
    recipe().rename("korean")
    assert clozekit.run("korean", dry_run=True)["recipe"] == "korean"
    with pytest.raises(ClozekitError, match=r"corean: no such file.* 'japanese', 'korean'"):
        clozekit.run("corean")


@pytest.fixture
def plan_full_profile(monkeypatch, tmp_path):
    """Return a function that plans a full profile without requiring its input files."""
    monkeypatch.setattr(recipe_plan, "_is_hub_input", lambda *_: False)
    return lambda path: recipe_plan.plan_steps(
        options.RunOptions(recipe=path, set={"data": str(tmp_path)}), tmp_path / "out"
    )


def test_full_profiles_are_valid(plan_full_profile):
    steps = {path.stem: {step.name: step.settings for step in plan_full_profile(path)} for path in BUILTIN_RECIPES}
    assert list(steps) == ["bert", "glue", "japanese", "korean", "serving", "spanish"]
    assert len(steps["japanese"]["classification"]["model"]) == 10 + 2
    assert Path(steps["bert"]["batch-96"]["model_config"]).is_file()


GLUE = {
    "cola": (None, "gj04\t{label}\t\t{a}"),
    "sst-2": ("sentence\tlabel", "{a}\t{label}"),
    "mrpc": ("\ufeffQuality\t#1 ID\t#2 ID\t#1 String\t#2 String", "{label}\t{n}\t{n}\t{a}\t{b}"),
    "sts-b": (
        "index\tgenre\tyear\tsource1\tsource2\tsentence1\tsentence2\tscore",
        "{n}\tg\t2012\tnone\tnone\t{a}\t{b}\t{label}.000",
    ),
    "qqp": ("id\tqid1\tqid2\tquestion1\tquestion2\tis_duplicate", "{n}\t1\t2\t{a}\t{b}\t{label}"),
    "mnli": (
        "index\tgenre\tsentence1_parse\tsentence2_parse\tsentence1\tsentence2\tlabel1\tgold_label",
        "{n}\tg\t( x )\t( y )\t{a}\t{b}\tneutral\t{label}",
    ),
    "qnli": ("index\tquestion\tsentence\tlabel", "{n}\t{a}\t{b}\t{label}"),
    "rte": ("index\tsentence1\tsentence2\tlabel", "{n}\t{a}\t{b}\t{label}"),
}


@pytest.mark.parametrize("name", GLUE)
def test_glue_steps_read_the_official_file_formats(plan_full_profile, name):
    (step,) = [step for step in plan_full_profile(BUILTIN_RECIPES[1]) if step.name == name]
    header, row_format = GLUE[name]
    for split, numbers in (("train", range(40, 80)), ("test", range(40))):
        lines = [row_format.format(n=n, label=n % 2, a=f'"First {n}', b=f"second {n}") for n in numbers]
        path = Path(step.settings[split])
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(filter(None, [header, *lines])) + "\n", encoding="utf-8")
    rows = read_finetune_data(options.SweepOptions(**step.settings)).splits["test"]
    assert len(rows) == 40
    assert (rows[3].text, rows[3].text2) == ('"First 3', "second 3" if "{b}" in row_format else None)
    assert float(rows[3].label or rows[3].score) == 1


def test_bert_recipe_runs_on_tab_separated_pairs(tmp_path):
    texts = [row["text"] for row in generate_classification_rows(400)]
    (tmp_path / "pairs.txt").write_text("".join(f"{a}\t{b}\n" for a, b in zip(texts[::2], texts[1::2], strict=True)))
    test_profile = (
        "[profiles.test.defaults]\npretrain = { layers = 1, width = 24, ffn = 24, steps = 2, max-length = 32 }"
    )
    (tmp_path / "bert.toml").write_text(f"{BUILTIN_RECIPES[0].read_text()}\n{test_profile}")
    values = {"data": str(tmp_path), "here": str(BUILTIN_RECIPES[0].parent)}
    steps = clozekit.run(tmp_path / "bert.toml", profile="test", set=values, out=tmp_path / "out")["steps"]
    assert "nsp_accuracy" in steps["batch-96"]["dev"]["metrics"]
    assert all(
        title in (tmp_path / "out/report.html").read_text() for title in ("Masked-word loss", "Next-sentence loss")
    )


def test_binary_labels_report_the_positive_class_f1(pretrained_directory, tmp_path):
    rows = [row | {"label": int(row["label"] == "food")} for row in generate_classification_rows(60)]
    dev = clozekit.finetune(
        "classify", model=pretrained_directory, train=write_csv(tmp_path / "t.csv", rows), out=tmp_path / "o", epochs=2
    )["dev"]
    assert dev["metrics"]["positive_f1"] == dev["classes"]["1"]["f1"]
