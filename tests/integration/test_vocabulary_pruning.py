import json
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from support.result_assertions import assert_close
from support.samples import save_random_model, write_csv
from support.standard_graph import run_standard_graph
from support.tokenizer_builders import write_tokenizer_files

import clozekit
from clozekit import ClozekitError
from clozekit.commands.export import _generate_rows
from clozekit.data.corpus import TextCorpus
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.vocabulary import list_required_token_ids, prune_word_embeddings
from clozekit.pipelines.quantization import encode_built_in_records
from clozekit.pipelines.vocabulary_pruning import iter_corpus_texts, select_vocabulary
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.options import ExportOptions
from clozekit.schemas.records import Record, Span
from clozekit.tasks.registry import build_task

CORPUS = ["el fútbol de hoy.", "el arroz de otoño"]
UNSEEN_TEXTS = ["the soup is piña", "한국 김치 날씨", "今日 野球 ゴール"]  # only the first is in the corpus's script


def test_pruned_export_matches_the_original_and_loads_in_transformers(tokenizer_directory, tmp_path):
    """A tagger's logits have a row per token, so their shape changes with the tokens."""
    labels = {"id2label": {0: "O", 1: "B-X", 2: "I-X"}}
    source = save_random_model(
        "roberta", "tags", tokenizer_directory, tmp_path / "source", num_hidden_layers=1, **labels
    )
    corpus_path, out = write_csv(tmp_path / "corpus.csv", [{"text": text} for text in CORPUS]), tmp_path / "out"
    options = {"prune_vocabulary": corpus_path, "dev": [{"text": text} for text in UNSEEN_TEXTS], "min_agreement": 0}
    result = clozekit.export(source, out=out, **options)
    original, exported = clozekit.load(source, precision="fp32"), clozekit.load(out)
    assert result["original_vocab_size"] == original.tokenizer.vocab_size
    assert result["pruned_vocab_size"] == exported.tokenizer.vocab_size < result["original_vocab_size"]
    assert (result["retokenized_rows"], result["output_error"]) == (2, pytest.approx(0, abs=1e-4))
    files = [path for path in out.rglob("*") if path.is_file() and ".cache" not in path.relative_to(out).parts]
    assert result["export_bytes"] == sum(path.stat().st_size for path in files)
    assert not any(b"corpus.csv" in path.read_bytes() for path in files)
    texts = [*CORPUS, UNSEEN_TEXTS[0]]
    assert_close(exported.predict(texts), original.predict(texts))

    assert transformers.AutoConfig.from_pretrained(out).vocab_size == result["pruned_vocab_size"]
    source_inputs, inputs = (
        transformers.AutoTokenizer.from_pretrained(path)(CORPUS[:1], return_tensors="pt") for path in (source, out)
    )
    expected = transformers.AutoModelForTokenClassification.from_pretrained(source)(**source_inputs).logits
    torch.testing.assert_close(run_standard_graph(out, inputs)["logits"], expected, atol=1e-4, rtol=0)

    assert clozekit.export(source, out=out, **options) == result
    write_csv(corpus_path, [{"text": UNSEEN_TEXTS[1]}])
    with pytest.raises(ClozekitError, match="contains another run"):
        clozekit.export(source, out=out, **options)


@pytest.mark.parametrize("model_type", ["roberta", "modernbert", "albert"])
def test_pruned_network_computes_the_same_logits(model_type, tokenizer_directory, tmp_path):
    last_id = clozekit.load_tokenizer(tokenizer_directory).vocab_size - 1
    pad_token_id = last_id if model_type == "modernbert" else 1
    source = save_random_model(model_type, "classes", tokenizer_directory, tmp_path, pad_token_id=pad_token_id)
    model, config = clozekit.load(source, precision="fp32"), ModelConfig.from_directory(source)
    expected = model.predict(CORPUS)
    vocabulary = select_vocabulary(model.task, config, CORPUS, [])
    prune_word_embeddings(model.backend.network, vocabulary.original_ids, vocabulary.config)
    assert len(model.backend.network.get_word_embeddings().weight) == vocabulary.config["vocab_size"] <= last_id
    assert vocabulary.original_ids[vocabulary.config["pad_token_id"]] == pad_token_id
    assert replace(model, task=vocabulary.task).predict(CORPUS) == expected


def test_ids_up_to_a_position_offset_are_required():
    settings = transformers.RobertaConfig(vocab_size=50, pad_token_id=3, eos_token_id=40, bos_token_id=-1).to_dict()
    assert set(list_required_token_ids(ModelConfig(settings, "config"), 50)) == {0, 1, 2, 3, 40}
    with pytest.raises(ClozekitError, match="pad_token_id is 3"):
        list_required_token_ids(ModelConfig(settings, "config"), 3)


def test_prompts_and_relation_markers_keep_their_tokens(tmp_path):
    """The tokenizer has no punctuation for markers, so they are its last tokens."""
    pieces = ["el", "pan", "д", "##а", "##д", *("д" + "а" * count for count in range(1, 7))]
    tokenizer = clozekit.load_tokenizer(write_tokenizer_files(tmp_path, pieces, do_lower_case=False))
    config = ModelConfig(transformers.BertConfig(vocab_size=tokenizer.vocab_size).to_dict(), "config")
    spec = TaskSpec(task="classify", labels=["a", "b"], max_length=32, prompts={"query": "да "})
    vocabulary = select_vocabulary(build_task(spec, tokenizer), config, CORPUS, [])
    assert vocabulary.find_retokenized_indices([Record("да"), Record("даа")]) == [1]
    task = build_task(TaskSpec(task="relation", labels=["a", "b"], max_length=32), tokenizer)
    record = Record("el pan", arguments=(Span(0, 2), Span(3, 6)))
    assert select_vocabulary(task, config, CORPUS, []).find_retokenized_indices([record]) == []


def test_generated_rows_have_only_kept_tokens(tokenizer_directory, tmp_path):
    model = clozekit.load(save_random_model("bert", "classes", tokenizer_directory, tmp_path))
    built_in_records = encode_built_in_records(model)
    vocabulary = select_vocabulary(model.task, ModelConfig.from_directory(tmp_path), CORPUS, built_in_records)
    examples = [encoded.record for encoded in built_in_records]
    records = _generate_rows(ExportOptions(model="model", out="out"), model.task, examples, vocabulary).records
    assert len(records) == 300
    assert np.isin(model.tokenizer.encode_flat([record.text for record in records]).ids, vocabulary.original_ids).all()


def test_corpus_has_plain_text_tables_and_the_rows_of_the_task(tokenizer_directory, tmp_path):
    model = clozekit.load(save_random_model("bert", "answers", tokenizer_directory, tmp_path / "model", num_labels=2))
    (directory := tmp_path / "corpus").mkdir()
    (directory / "a.jsonl").write_text(json.dumps({"context": "el pan", "question": "de hoy"}))
    (directory / "b.txt").write_text("el gol\n")
    write_csv(directory / "c.csv", [{"text": "el arroz"}])
    corpus = TextCorpus.from_patterns([directory / "*"], "utf-8")
    assert list(iter_corpus_texts(corpus, model.build_reader())) == ["el pan", "de hoy", "el gol", "el arroz"]


def test_masked_language_model_is_rejected(tokenizer_directory, corpus_path, tmp_path):
    source = save_random_model("bert", "words", tokenizer_directory, tmp_path / "source")
    with pytest.raises(ClozekitError, match=r"masked language model cannot be pruned.*--embed"):
        clozekit.export(source, out=tmp_path / "out", prune_vocabulary=corpus_path)
    assert not (tmp_path / "out").exists()
