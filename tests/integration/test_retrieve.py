import json
import shutil
import subprocess
import sys
import tracemalloc
from statistics import fmean

import numpy as np
import pytest
import pytrec_eval
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.losses import MultipleNegativesRankingLoss
from support.data_readers import read_records
from support.interruption import interrupt_at_step
from support.parity import assert_same_weights
from support.result_assertions import assert_close
from support.samples import write_beir_dataset, write_csv
from support.task_rows import generate_retrieval_rows
from support.waiting import TIMEOUT_SECONDS

import clozekit
from clozekit import ClozekitError
from clozekit.pipelines.distillation.transfer_set import read_unlabeled_records
from clozekit.pipelines.finetuning_data import FinetuneData
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.options import DistillOptions
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord
from clozekit.tasks.registry import build_task
from clozekit.tasks.retrieve import PASSAGE, QUERY
from clozekit.training.contrastive import ContrastiveTrainer

TREC_NAMES = {"ndcg_at_10": "ndcg_cut_10", "recall_at_1": "recall_1", "recall_at_10": "recall_10", "mrr": "recip_rank"}


@pytest.fixture(scope="module")
def options(pretrained_directory, tmp_path_factory):
    rows = [row | {"negative": row["query"] + " hoy"} for row in generate_retrieval_rows(60, 0)]
    train = write_csv(tmp_path_factory.mktemp("pairs") / "train.csv", rows)
    return {"model": pretrained_directory, "train": train, "steps": 4, "adam_epsilon": 1e-4, "precision": "fp32"}


@pytest.fixture(scope="module")
def expected_directory(options, tmp_path_factory):
    return clozekit.finetune("retrieve", **options, out=tmp_path_factory.mktemp("expected"))["out"]


def test_training_improves_on_the_untrained_model_and_bm25_is_a_baseline(pretrained_directory, tmp_path):
    splits = {"train": generate_retrieval_rows(400, 0), "test": generate_retrieval_rows(60, 1)}
    result = clozekit.sweep("retrieve", model=pretrained_directory, **splits, out=tmp_path, lr=2e-3, steps=40, seeds=1)
    scores = {name.replace(pretrained_directory.name, "model"): row["mean"] for name, row in result["models"].items()}
    assert scores["model"] > scores["untrained model"] + 0.03
    assert scores["BM25"] > 0.8


def test_metrics_equal_trec_eval_on_a_beir_dataset(get_finetuned_directory, tmp_path):
    directory, rows, rng = get_finetuned_directory("retrieve"), generate_retrieval_rows(80, 5), np.random.default_rng(0)
    queries, passages = sorted({row["query"] for row in rows[:30]}), sorted({row["passage"] for row in rows})
    judgments = [
        (query, passage, gain)
        for query in range(len(queries))
        for passage, gain in zip(rng.choice(len(passages), query % 4 + 1, replace=False), (1, 3, 0, 2), strict=False)
    ]
    write_beir_dataset(tmp_path, queries, passages, {"test": judgments})
    reference = SentenceTransformer(str(directory))
    scores = reference.similarity(reference.encode_query(queries), reference.encode_document(passages)).tolist()
    relevance = {str(query): {} for query in range(len(queries))}
    for query, passage, gain in judgments:
        relevance[str(query)][str(passage)] = gain
    run = {str(query): {str(index): score for index, score in enumerate(row)} for query, row in enumerate(scores)}
    results = pytrec_eval.RelevanceEvaluator(relevance, {"ndcg_cut.10", "recall.1,10", "recip_rank"}).evaluate(run)
    expected = {name: fmean(result[key] for result in results.values()) for name, key in TREC_NAMES.items()}
    assert clozekit.evaluate(directory, tmp_path, precision="fp32")["metrics"] == pytest.approx(expected)


def test_ranking_does_not_store_the_score_matrix_and_ties_rank_last():
    def build_output(index):
        record = Record(f"p{index}", question=f"q{index}")
        encoded = EncodedRecord(record, [], {(QUERY, record.question): 1, (PASSAGE, record.text): 1})
        return encoded, {"embedding": np.ones((2, 1), np.float32)}

    task, outputs = build_task(TaskSpec(task="retrieve")), list(map(build_output, range(3000)))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("clozekit.tasks.retrieve._SCORE_BLOCK_SIZE", 30_000)
        tracemalloc.start()
        metrics, (_, peak_bytes) = task.compute_metrics(outputs).metrics, tracemalloc.get_traced_memory()
        tracemalloc.stop()
    assert metrics == pytest.approx({"ndcg_at_10": 0, "recall_at_1": 0, "recall_at_10": 0, "mrr": 1 / 3000})
    assert peak_bytes < 3000**2 * 4 / 5


def test_first_loss_equals_that_of_sentence_transformers(get_finetuned_directory, tmp_path):
    directory, rows, events = get_finetuned_directory("retrieve"), generate_retrieval_rows(24, 7)[::2], []
    options = {"dev_fraction": 0, "steps": 1, "precision": "fp32", "on_event": events.append}
    clozekit.finetune("retrieve", model=directory, train=rows, out=tmp_path, **options)
    reference = SentenceTransformer(str(directory)).eval()
    features = [reference.preprocess([row[key] for row in rows]) for key in ("query", "passage")]
    expected = MultipleNegativesRankingLoss(reference)(features, None).item()
    assert events[0]["losses"]["embedding"] == pytest.approx(expected, rel=1e-3)


def test_micro_batches_memory_errors_and_interruptions_do_not_change_the_update(options, expected_directory, tmp_path):
    clozekit.finetune("retrieve", **options, out=tmp_path / "cached", micro_batch_size=5)
    assert_same_weights(tmp_path / "cached", expected_directory, tolerance=1e-4)
    interrupt_at_step(3, lambda: clozekit.finetune("retrieve", **options, out=tmp_path / "resumed"))
    clozekit.finetune("retrieve", **options, out=tmp_path / "resumed")
    assert_same_weights(tmp_path / "resumed", expected_directory, tolerance=0)

    def fail_on_selected_calls(*arguments):
        calls.append(None)
        if len(calls) in (1, 9):
            raise torch.OutOfMemoryError
        return run_forward(*arguments)

    calls, run_forward = [], ContrastiveTrainer._run_forward
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ContrastiveTrainer, "_run_forward", fail_on_selected_calls)
        clozekit.finetune("retrieve", **options, out=tmp_path / "split")
    assert_same_weights(tmp_path / "split", expected_directory, tolerance=1e-4)


def test_repeated_forward_passes_have_the_same_dropout(options, tmp_path, monkeypatch):
    for count in (1, 100):
        monkeypatch.setattr("clozekit.training.contrastive._CPU_RETAINED_BATCHES", count)
        monkeypatch.setattr("clozekit.modeling.device.DeviceContext.compute_max_tokens", lambda *_: 100)
        clozekit.finetune("retrieve", **options, out=tmp_path / str(count), dropout=0.2)
    assert_same_weights(tmp_path / "1", tmp_path / "100", tolerance=1e-5)


@pytest.mark.slow
def test_two_processes_match_one(options, expected_directory, tmp_path):
    torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in (options | {"out": tmp_path}).items()]
    command = [sys.executable, "-m", *torchrun, "-m", "clozekit", "finetune", "retrieve", *flags]
    process = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS, check=False)
    assert process.returncode == 0, process.stderr
    assert_same_weights(tmp_path, expected_directory, tolerance=1e-4)


def test_prompts_of_the_base_model_are_used_and_saved(options, expected_directory, tmp_path):
    base = shutil.copytree(expected_directory, tmp_path / "base", ignore=shutil.ignore_patterns("clozekit.json"))
    prompts = {"query": "hoy ", "passage": "the año "}
    (base / "config_sentence_transformers.json").write_text(json.dumps({"prompts": prompts}))
    (base / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 8}))
    options = options | {"model": base}
    model = clozekit.load(clozekit.finetune("retrieve", **options, out=tmp_path / "model")["out"], precision="fp32")
    reference = SentenceTransformer(str(tmp_path / "model"))
    assert reference.max_seq_length == model.manifest.length_limit
    for key, encode in {"query": reference.encode_query, "passage": reference.encode_document}.items():
        assert_close(model.predict({key: "el pan"})["embedding"], encode("el pan").tolist())
        assert_close(encode("el pan").tolist(), reference.encode(prompts[key] + "el pan").tolist())
    with pytest.raises(ClozekitError, match="different prompts for queries and passages"):
        model.predict("el pan")
    assert model.predict("el pan", prompt_name="query") == model.predict({"query": "el pan"})
    assert_close(model.predict({"query": "el pan"}, prompt="")["embedding"], reference.encode("el pan").tolist())
    flags = {"prompt": "hoy ", "passage_prompt": "the año "}
    options["max_length"] = reference.max_seq_length
    clozekit.finetune("retrieve", **options | {"model": expected_directory}, **flags, out=tmp_path / "flags")
    assert_same_weights(tmp_path / "flags", tmp_path / "model", tolerance=0)


def test_distill_drops_held_out_texts_and_blank_lines(expected_directory, tmp_path):
    model, rows = clozekit.load(expected_directory), generate_retrieval_rows(8, 0)
    records = read_records("retrieve", rows)
    data = FinetuneData(model.task.spec, {"train": records[:4], "dev": records[4:]}, {})
    (tmp_path / "texts.txt").write_text(f"{rows[5]['query']}\n\nel pan\n{rows[7]['passage']}\n", encoding="utf-8")
    options = DistillOptions(teacher="-", train=rows, unlabeled=tmp_path / "texts.txt", out=tmp_path)
    assert [record.text for record in read_unlabeled_records(options, model, data)] == ["el pan"]
