import pytest

from clozekit.evaluation.leaderboard import Leaderboard
from clozekit.evaluation.result_store import EvaluationResults
from clozekit.pipelines.finetuning_data import FinetuneData, read_finetune_data
from clozekit.pipelines.sweep.baselines import evaluate_baselines
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.options import CheckOptions
from clozekit.schemas.records import Record


@pytest.mark.parametrize(
    ("task", "train_path", "dev_path", "min_score"),
    [
        ("classify", "ja/sib200/train.tsv", "ja/sib200/test.tsv", 0.75),
        ("tag", "ja/stockmark-ner/split/train.json", "ja/stockmark-ner/split/dev.json", 0.25),
    ],
)
def test_best_baseline_reaches_a_minimum_score_on_real_data(data_directory, task, train_path, dev_path, min_score):
    paths = {"train": data_directory / train_path, "dev": data_directory / dev_path}
    data = read_finetune_data(CheckOptions(task=task, model="m", limit=1200, **paths))
    results = EvaluationResults(
        spec=data.spec, split="dev", rows=data.splits["dev"], entries=list(evaluate_baselines(data))
    )
    assert Leaderboard("", results).ranking[0].mean > min_score


def test_baselines_do_not_train_on_evaluated_rows_that_differ_in_case_or_whitespace():
    train = [Record("one", label="a"), Record("two", label="a"), Record("three", label="b")]
    test = [Record(f"test row {index}", label="b") for index in range(5)]
    leaked = [record._replace(text=record.text.upper().replace(" ", "  ")) for record in test]
    spec = TaskSpec(task="classify", labels=["a", "b"])
    expected, actual = (
        [
            result.runs[0].outcomes
            for result in evaluate_baselines(FinetuneData(spec, {"train": rows, "test": test}, {}))
        ]
        for rows in (train, train + leaked)
    )
    assert actual == expected
