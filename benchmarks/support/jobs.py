"""The training jobs. A job is a dict of options that fixes the model, data, batch size and step count."""

import json
from itertools import batched
from typing import NamedTuple

import clozekit
from benchmarks.support import public_data, synthetic_data
from benchmarks.support.row_files import write_jsonl
from clozekit.storage.hub import resolve_model_path

MINILM = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"


class Workload(NamedTuple):
    max_length: int
    batch_size: int
    steps: int


class PretrainingSpec(NamedTuple):
    model_type: str
    layer_count: int
    hidden_size: int
    intermediate_size: int
    vocab_size: int
    cpu_workload: Workload
    gpu_workload: Workload


class Dataset(NamedTuple):
    train_path: str
    test_path: str
    row_count: int  # training rows on a CPU


# On a GPU, a run of fewer than 32 steps is neither compiled nor captured.
PRETRAINING_SPECS = {
    "modern-base": PretrainingSpec("modernbert", 22, 768, 1152, 50_368, Workload(256, 4, 10), Workload(1024, 64, 32)),
    "roberta-base": PretrainingSpec("roberta", 12, 768, 3072, 32_000, Workload(256, 4, 16), Workload(512, 64, 40)),
    "roberta-mini": PretrainingSpec("roberta", 4, 256, 1024, 32_000, Workload(128, 16, 60), Workload(128, 256, 100)),
    "bert-mini": PretrainingSpec("bert", 4, 256, 1024, 32_000, Workload(128, 16, 30), Workload(128, 256, 100)),
    "modern-mini": PretrainingSpec("modernbert", 4, 256, 384, 32_000, Workload(128, 16, 60), Workload(128, 256, 100)),
}
TASK_DATASETS = {
    "classify": Dataset("ko/nsmc/train.tsv.gz", "ko/nsmc/dev.tsv", 960),
    "similarity": Dataset("ko/korsts/sts-train.tsv", "ko/korsts/sts-test.tsv", 640),
    "tag": Dataset("en/wnut17/wnut17train.conll", "en/wnut17/emerging.dev.conll", 640),
    "relation": Dataset("en/semeval2010-task8/TRAIN_FILE.TXT", "en/semeval2010-task8/TEST_FILE_FULL.TXT", 640),
    "qa": Dataset("es/squad-es-v1.1/split/train.json.gz", "es/squad-es-v1.1/split/dev.json", 192),
}
LONG_JOB_NAMES = [f"{task}-long" for task in TASK_DATASETS if task != "qa"]  # qa contexts are already long
JOB_NAMES = [*PRETRAINING_SPECS, *TASK_DATASETS, *LONG_JOB_NAMES]
_ROWS_PER_LONG_ROW = 8
_CHARACTERS_PER_TOKEN = 5  # an upper estimate
_DEV_DOCUMENT_COUNT = 4


def _load_documents(data_directory):
    if data_directory:
        return public_data.read_corpus(data_directory / "es/raw-eltec").split("\n\n")
    return synthetic_data.generate_documents()


def _train_tokenizer(documents, work_directory):
    """Return the directory of a byte-level BPE tokenizer, which is trained once for each `work_directory`."""
    corpus_path, tokenizer_directory = work_directory / "all.txt", work_directory / "tokenizer"
    if not tokenizer_directory.exists():
        corpus_path.write_text("\n\n".join(documents), encoding="utf-8")
        clozekit.tokenizer(corpus_path, out=tokenizer_directory, algorithm="byte-bpe", quiet=True)
    return tokenizer_directory


def _build_model_config(spec, max_length):
    config = {
        "model_type": spec.model_type,
        "num_hidden_layers": spec.layer_count,
        "hidden_size": spec.hidden_size,
        "intermediate_size": spec.intermediate_size,
        "num_attention_heads": spec.hidden_size // 64,
        "vocab_size": spec.vocab_size,
        "max_position_embeddings": max_length + 1,
        "pad_token_id": 0,
        **dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2),
    }
    return config | ({"type_vocab_size": 1, "layer_norm_eps": 1e-5} if spec.model_type == "roberta" else {})


def build_pretraining_job(name, is_gpu, data_directory, work_directory):
    """Write the job's input files to `work_directory`. Without `data_directory`, the text is synthetic."""
    spec = PRETRAINING_SPECS[name]
    workload = spec.gpu_workload if is_gpu else spec.cpu_workload
    documents = _load_documents(data_directory)
    tokens_per_step = workload.batch_size * workload.max_length

    # Write only as much text as the steps consume, so that tokenization does not dominate the process time.
    remaining_characters, train_documents = workload.steps * tokens_per_step * _CHARACTERS_PER_TOKEN, []
    for document in documents[_DEV_DOCUMENT_COUNT:]:
        train_documents.append(document)
        if (remaining_characters := remaining_characters - len(document)) < 0:
            break
    job = {
        "corpus": work_directory / "train.txt",
        "dev": work_directory / "dev.txt",
        "tokenizer": work_directory / f"tokenizer-{spec.vocab_size}",
        "model_config": work_directory / "config.json",
        **workload._asdict(),
        "lr": 7e-4 if spec.hidden_size == 256 else 2e-4,
        "mask_rate": 0.3 if spec.model_type == "modernbert" else 0.15,
    }
    job["corpus"].write_text("\n\n".join(train_documents), encoding="utf-8")
    job["dev"].write_text("\n\n".join(documents[:_DEV_DOCUMENT_COUNT])[: 8 * tokens_per_step], encoding="utf-8")
    job["model_config"].write_text(json.dumps(_build_model_config(spec, workload.max_length)))
    synthetic_data.save_padded_tokenizer(_train_tokenizer(documents, work_directory), spec.vocab_size, job["tokenizer"])
    return job


def compute_flops_per_step(name, job):
    """Return the matrix multiplication FLOPs of one clozekit step, whose last layer runs only at masked positions."""
    spec = PRETRAINING_SPECS[name]
    hidden_size, ffn_matrix_count = spec.hidden_size, 3 if spec.model_type == "modernbert" else 2
    # Multiply-accumulate operations (MACs) of the forward pass. Each costs 6 FLOPs, including the backward pass.
    layer_macs = hidden_size * (4 * hidden_size + ffn_matrix_count * spec.intermediate_size + 2 * job["max_length"])
    token_macs = (spec.layer_count - 1) * layer_macs + 2 * hidden_size**2
    masked_token_macs = layer_macs + hidden_size * (spec.vocab_size - hidden_size)
    return 6 * job["batch_size"] * job["max_length"] * (token_macs + job["mask_rate"] * masked_token_macs)


def build_finetuning_job(name, is_gpu, data_directory, work_directory):
    """Write the job's input files to `work_directory`. Without `data_directory`, the rows and model are synthetic."""
    task, is_long = name.removesuffix("-long"), name in LONG_JOB_NAMES
    train_path, test_path, row_count = TASK_DATASETS[task]
    row_count, batch_size = (10 * row_count, 32) if is_gpu else (row_count, 8 if is_long else 16)
    if data_directory:
        train_rows = public_data.sample_rows(task, data_directory / train_path, row_count)
        holdout_rows = public_data.sample_rows(task, data_directory / test_path, row_count)
        model = resolve_model_path(MINILM)
    else:
        train_rows, holdout_rows = (synthetic_data.generate_rows(task, row_count, seed) for seed in (0, 1))
        tokenizer_directory = _train_tokenizer(synthetic_data.generate_documents(), work_directory)
        model = synthetic_data.save_random_model(tokenizer_directory, work_directory / "model", is_gpu)
    if is_long:
        train_rows, holdout_rows = concatenate_rows(train_rows), concatenate_rows(holdout_rows)
    return write_finetuning_job(name, model, train_rows, holdout_rows, work_directory) | {"batch_size": batch_size}


def write_finetuning_job(name, model, train_rows, holdout_rows, work_directory):
    """The dev split has 10% as many rows as the training split, and the test split 40%."""
    row_count = len(train_rows)
    return {
        "task": name.removesuffix("-long"),
        "model": model,
        "train": write_jsonl(work_directory / "train.jsonl", train_rows),
        "dev": write_jsonl(work_directory / "dev.jsonl", holdout_rows[: row_count // 10]),
        "test": write_jsonl(work_directory / "test.jsonl", holdout_rows[row_count // 10 : row_count // 2]),
        "epochs": 1,
        "lr": 1e-4,
        "max_length": get_max_length(name),
    }


def get_max_length(name):
    return 512 if name in LONG_JOB_NAMES else 384 if name == "qa" else 128


def concatenate_rows(rows):
    """Merge every `_ROWS_PER_LONG_ROW` rows into one, which has the first row's label and the entities of all."""
    long_rows = []
    for first_row, *next_rows in batched(rows, _ROWS_PER_LONG_ROW):
        long_row = dict(first_row)
        for row in next_rows:
            if "entities" in long_row:
                offset = len(long_row["text"]) + 1
                shifted_entities = [(start + offset, end + offset, label) for start, end, label in row["entities"]]
                long_row["entities"] = [*long_row["entities"], *shifted_entities]
            long_row |= {key: f"{long_row[key]} {row[key]}" for key in long_row.keys() & {"text", "text2"}}
        long_rows.append(long_row)
    return long_rows
