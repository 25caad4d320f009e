"""`pretrain --model --tokenizer`"""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from support.interruption import interrupt_at_step
from support.parity import assert_close, assert_loads_in_transformers
from support.samples import MODEL_TYPES, generate_classification_rows, save_random_model

import clozekit
from clozekit.errors import ClozekitError
from clozekit.schemas.records import Record
from clozekit.tokens.token_mapping import map_tokens

FROZEN = {"steps": 1, "lr": 1e-12, "batch_size": 2, "precision": "fp32"}
TEXTS = [row["text"] for row in generate_classification_rows(20)]


@pytest.fixture(scope="module")
def source_tokenizer(corpus_path, tmp_path_factory):
    """Its vocabulary is small enough to split most words."""
    output_directory = tmp_path_factory.mktemp("source_tokenizer")
    clozekit.tokenizer(corpus_path, out=output_directory, vocab_size=130, segmenter="none")
    return output_directory


@pytest.fixture(scope="module")
def target_tokenizer(corpus_path, tmp_path_factory):
    """Its word marker, its special tokens' spelling and their ids all differ from those of `source_tokenizer`."""
    output_directory, special_tokens = tmp_path_factory.mktemp("target_tokenizer"), ["<s>", "</s>", "<pad>", "<mask>"]
    clozekit.tokenizer(
        corpus_path, out=output_directory, algorithm="bpe", segmenter="none", special_tokens=special_tokens
    )
    return output_directory


@pytest.fixture(scope="module")
def source_model(corpus_path, source_tokenizer, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("source_model")
    options = {"layers": 3, "width": 32, "max_length": 48, "steps": 30, "optimizer": "adamw"}
    clozekit.pretrain(corpus_path, out=output_directory, tokenizer=source_tokenizer, **options)
    return output_directory


def read_weights(directory):
    return (directory / "model.safetensors").read_bytes()


def compute_hidden_states(model, tokenizer, text):
    with torch.no_grad():
        return model.base_model(torch.tensor(tokenizer.encode([text])[0].ids)[None]).last_hidden_state[0]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        *((model_type, {}) for model_type in MODEL_TYPES),
        ("bert", {"tie_word_embeddings": False}),
        ("modernbert", {"decoder_bias": False}),
        # These run in the adapter.
        ("albert", {"embedding_size": 16}),
        ("roberta-prelayernorm", {"tie_word_embeddings": False}),
    ],
)
def test_copied_tokens_keep_their_outputs(
    model_type, config, corpus_path, source_tokenizer, target_tokenizer, tmp_path
):
    source, output_directory = (
        save_random_model(model_type, "words", source_tokenizer, tmp_path / "source", **config),
        tmp_path / "out",
    )
    clozekit.pretrain(corpus_path, model=source, tokenizer=target_tokenizer, out=output_directory, **FROZEN)
    assert_loads_in_transformers(output_directory, "words", [Record("el pan de [MASK] is 김치.")])

    directories = source, output_directory
    models = [transformers.AutoModelForMaskedLM.from_pretrained(directory) for directory in directories]
    tokenizers = list(map(clozekit.load_tokenizer, directories))
    assert (models[1].config.vocab_size, models[1].config.pad_token_id) == (tokenizers[1].vocab_size, 2)
    assert clozekit.load(output_directory).task.length_limit == clozekit.load(source).task.length_limit
    expected, actual = map(compute_hidden_states, models, tokenizers, ["el de el"] * 2)
    assert_close(actual, expected)
    expected, actual = (
        model.get_output_embeddings().weight[tokenizer.encode_to_ids(["el de"])[0]]
        for model, tokenizer in zip(models, tokenizers, strict=True)
    )
    assert_close(actual, expected)


def test_distillation_reduces_the_hidden_state_error(
    corpus_path, source_tokenizer, target_tokenizer, tmp_path, monkeypatch
):
    def compute_error(output_directory):
        clozekit.pretrain(corpus_path, model=source, tokenizer=target_tokenizer, out=output_directory, **FROZEN)
        directories = source, output_directory
        models = list(map(transformers.AutoModelForMaskedLM.from_pretrained, directories))
        tokenizers = list(map(clozekit.load_tokenizer, directories))
        mapping, errors = map_tokens(*tokenizers, TEXTS), []
        for text in TEXTS:
            source_states, states = (x[1:-1] for x in map(compute_hidden_states, models, tokenizers, [text] * 2))
            lengths = [len(mapping[token_id]) for token_id in tokenizers[1].encode_to_ids([text])[0]]
            errors.append((torch.stack([x.mean(0) for x in source_states.split(lengths)]) - states).square().mean())
        return np.mean(errors)

    source = save_random_model("modernbert", "words", source_tokenizer, tmp_path / "source", num_hidden_layers=1)
    distilled_error = compute_error(tmp_path / "distilled")
    monkeypatch.setattr("clozekit.training.embedding_distillation._STEP_COUNT", 0)
    assert distilled_error < 0.9 * compute_error(tmp_path / "interpolated")


def test_command_reports_the_transfer(run_cli, caplog, corpus_path, source_model, target_tokenizer, tmp_path):
    options = "--model", source_model, "--tokenizer", target_tokenizer, "--out", tmp_path, "--steps", 1, "--json"
    status, stdout, _ = run_cli("pretrain", corpus_path, *options)
    result, tokenizers = json.loads(stdout), list(map(clozekit.load_tokenizer, (source_model, target_tokenizer)))
    assert status == 0
    assert f"{result['copied_tokens']} are copied, and {result['initialized_tokens']} initialized" in caplog.text
    assert result["copied_tokens"] + result["initialized_tokens"] == tokenizers[1].vocab_size
    lines = corpus_path.read_text("utf-8").splitlines()
    source_count, count = (len(tokenizer.encode_flat(lines).ids) for tokenizer in tokenizers)
    assert result["token_count_ratio"] == pytest.approx(count / source_count)
    # The output bias alone excludes the pieces that the corpus never uses.
    assert result["dev"]["metrics"]["loss"] < np.log(tokenizers[1].vocab_size) - 1


def test_run_resumes_without_repeating_the_initialization(
    corpus_path, source_model, target_tokenizer, tmp_path, monkeypatch
):
    options = {"model": source_model, "tokenizer": target_tokenizer, "steps": 4}
    expected = clozekit.pretrain(corpus_path, out=tmp_path / "expected", **options)
    interrupt_at_step(2, lambda: clozekit.pretrain(corpus_path, out=tmp_path / "resumed", **options))
    monkeypatch.delattr("clozekit.pipelines.vocabulary_transfer.map_tokens")
    actual = clozekit.pretrain(corpus_path, out=tmp_path / "resumed", **options)
    assert actual | {"out": ""} == expected | {"out": ""}
    assert read_weights(tmp_path / "resumed") == read_weights(tmp_path / "expected")


def test_prepared_corpus_is_decoded(corpus_path, source_model, target_tokenizer, tmp_path):
    clozekit.prepare(corpus_path, tokenizer=target_tokenizer, out=tmp_path / "corpus")
    expected, actual = (
        clozekit.pretrain(corpus, model=source_model, tokenizer=target_tokenizer, out=tmp_path / name, **FROZEN)
        for name, corpus in {"plain": corpus_path, "prepared": tmp_path / "corpus"}.items()
    )
    assert actual["copied_tokens"] == expected["copied_tokens"]
    assert actual["token_count_ratio"] == pytest.approx(expected["token_count_ratio"], abs=0.01)
    assert actual["dev"]["metrics"] == pytest.approx(expected["dev"]["metrics"], rel=0.01)


def test_own_tokenizer_changes_nothing(corpus_path, source_model, source_tokenizer, tmp_path):
    expected = clozekit.pretrain(corpus_path, model=source_model, out=tmp_path / "omitted", steps=2)
    actual = clozekit.pretrain(
        corpus_path, model=source_model, tokenizer=source_tokenizer, out=tmp_path / "passed", steps=2
    )
    assert actual | {"out": ""} == expected | {"out": ""}
    for name in ("model.safetensors", "config.json", "clozekit.json"):
        assert (tmp_path / "passed" / name).read_bytes() == (tmp_path / "omitted" / name).read_bytes()


def test_transfer_has_its_own_defaults(corpus_path, source_tokenizer, target_tokenizer, tmp_path, monkeypatch):
    def read_manifest(name, **options):
        clozekit.pretrain(corpus_path, model=source, out=tmp_path / name, steps=1, batch_size=2, **options)
        return json.loads((tmp_path / name / "clozekit.json").read_bytes())

    monkeypatch.setattr("clozekit.pipelines.pretraining_data._MAX_TRANSFER_DEV_TOKENS", 40)
    source = save_random_model("bert", "words", source_tokenizer, tmp_path / "source", max_position_embeddings=200)
    continued, transferred = read_manifest("continued"), read_manifest("transferred", tokenizer=target_tokenizer)
    assert (continued["max_length"], transferred["max_length"], transferred["length_limit"]) == (200, 128, 200)
    assert transferred["settings"]["lr"] == pytest.approx(continued["settings"]["lr"] / 2, rel=0.05)
    assert transferred["data"]["held_out_tokens"] < 80 < continued["data"]["held_out_tokens"]


def test_task_model_with_a_linker_is_transferred(corpus_path, source_model, target_tokenizer, train_csv, tmp_path):
    (tmp_path / "names.tsv").write_text("name\ttype\npan\tfood\ngol\tsport\n")
    options = {"train": train_csv, "entities": tmp_path / "names.tsv", "steps": 1}
    clozekit.finetune("classify", model=source_model, out=tmp_path / "classifier", **options)
    output_directory = tmp_path / "out"
    clozekit.pretrain(
        corpus_path, model=tmp_path / "classifier", tokenizer=target_tokenizer, out=output_directory, **FROZEN
    )
    assert json.loads((output_directory / "config.json").read_bytes())["entity_types"] == ["food", "sport"]
    assert clozekit.load(output_directory).predict("el pan [MASK]")["candidates"]


@pytest.mark.parametrize(
    ("model_type", "config", "message"),
    [
        ("mpnet", {"pad_token_id": 1}, "padding token to have id 1, and in --tokenizer it has id 2"),
        ("mobilebert", {"embedding_size": 16, "intra_bottleneck_size": 16}, "mobilebert model cannot be replaced"),
    ],
)
def test_unsupported_model_is_rejected(
    model_type, config, message, corpus_path, source_tokenizer, target_tokenizer, tmp_path
):
    source = save_random_model(model_type, "words", source_tokenizer, tmp_path / "source", **config)
    with pytest.raises(ClozekitError, match=message):
        clozekit.pretrain(corpus_path, model=source, tokenizer=target_tokenizer, out=tmp_path / "out", **FROZEN)


def test_tokenizer_without_a_mask_token_is_rejected(corpus_path, source_model, target_tokenizer, tmp_path):
    directory = shutil.copytree(
        target_tokenizer, tmp_path / "tokenizer", ignore=shutil.ignore_patterns("clozekit.json")
    )
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "PreTrainedTokenizerFast"}')
    path = directory / "tokenizer.json"
    path.write_text(path.read_text("utf-8").replace("<mask>", "<other>"), "utf-8")
    with pytest.raises(ClozekitError, match="no mask token"):
        clozekit.pretrain(corpus_path, model=source_model, tokenizer=directory, out=tmp_path / "out", **FROZEN)
