"""Compares published checkpoints with transformers."""

import shutil

import numpy as np
import pytest
import sentencepiece
import transformers
from hypothesis import given
from support.parity import assert_loads_in_transformers, assert_same_logits_and_gradients
from support.published_models import MASKED_MODELS, MINILM
from support.samples import UNICODE_EDGE_CASE_TEXT, assert_valid_offsets, generate_classification_rows

import clozekit
from clozekit.batching.batch import Batch, HeadInput
from clozekit.batching.corpus import PreparedCorpus
from clozekit.data.columns import ColumnSelection
from clozekit.data.corpus import TextCorpus
from clozekit.data.parsers.classes import CLASSIFICATION_SCHEMA
from clozekit.data.reader import load_records
from clozekit.schemas.records import Record
from clozekit.storage.hub import resolve_model_path
from clozekit.tokens.serialization import load_tokenizer

pytestmark = pytest.mark.checkpoints

SST2 = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
ADAPTER_MODELS = ["albert/albert-base-v2", "sentence-transformers/all-mpnet-base-v2"]
TEXTS = [
    "El niño compró una piña en el mercado.",
    ("山田さんは東京で働く。", "그는 서울에서 산다."),
    "The harbour town grew up around a ford, where farmers from the hills came down to trade wool for salt and dried "
    "fish. When the railway arrived in 1868, the old market moved closer to the station, and the streets by the river "
    "fell quiet. Two floods and a fire later, little of the first settlement is left, apart from a stone bridge, a "
    "chapel and the names of a few lanes. Visitors today come mostly in summer, to walk along the cliffs or to take "
    "the ferry out to the islands, where thousands of seabirds nest between April and August. In winter the hotels "
    "close, the boats are pulled up for repairs, and the people who stay behind meet in the one remaining inn.",
]


def build_examples(model_directory, head_name):
    examples, tokenizer = [], load_tokenizer(model_directory)
    for encoding in tokenizer.encode(TEXTS, 512):
        ids = encoding.ids
        positions = np.array([0]) if head_name == "classes" else np.arange(2, len(ids) - 1, 6)
        head_input = HeadInput(positions, np.array([len(ids) % 3]) if head_name == "classes" else ids[positions])
        if head_name == "words":
            ids[positions] = tokenizer.get_special_token_id("mask")
        tokens = {"ids": ids, "segments": encoding.segments}
        examples.append(Batch(tokens, np.array([len(ids)]), {head_name: head_input}))
    return examples


@pytest.mark.parametrize("name", MASKED_MODELS)
def test_logits_and_gradients_match_transformers(name):
    model_directory = resolve_model_path(name)
    assert_same_logits_and_gradients(model_directory, "words", build_examples(model_directory, "words"))


@pytest.mark.parametrize("name", [*MASKED_MODELS, MINILM])
def test_finetuned_model_matches_transformers(name, tmp_path):
    clozekit.finetune("classify", model=name, train=generate_classification_rows(24), out=tmp_path, steps=2)
    records = [Record(TEXTS[0]), Record(*TEXTS[1]), Record("press [SEP] or [MASK], old <s>price</s>")]
    assert_loads_in_transformers(tmp_path, "classes", records)
    assert_same_logits_and_gradients(tmp_path, "classes", build_examples(tmp_path, "classes"))
    tokenizer = load_tokenizer(tmp_path)
    assert not set(tokenizer.encode_to_ids([records[2].text])[0]) & set(tokenizer.special_token_ids)
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", [*MASKED_MODELS, MINILM, SST2, *ADAPTER_MODELS])
def test_token_ids_match_transformers_on_real_text(name, data_directory):
    records = load_records(
        CLASSIFICATION_SCHEMA, str(data_directory / "*/sib200/train.tsv"), "utf-8", ColumnSelection()
    ).rows
    texts = [record.text for record in records]
    model_directory = resolve_model_path(name)
    expected = transformers.AutoTokenizer.from_pretrained(model_directory)(texts, split_special_tokens=True)
    encodings = load_tokenizer(model_directory).encode(texts, 10**6)
    assert [encoding.ids.tolist() for encoding in encodings] == expected["input_ids"]


@pytest.mark.parametrize("name", MASKED_MODELS)
def test_fill_mask_matches_pipeline(name):
    pipeline = transformers.pipeline("fill-mask", resolve_model_path(name), device="cpu")
    expected = pipeline(f"The capital of France is {pipeline.tokenizer.mask_token}, they say.")[0]
    prediction = clozekit.load(name, precision="fp32").predict("The capital of France is [MASK], they say.")
    actual = prediction["candidates"][0]
    assert actual["token"] == expected["token_str"].strip()
    assert actual["score"] == pytest.approx(expected["score"], abs=1e-4)
    assert actual["text"] == f"The capital of France is {actual['token']}, they say."


def test_classifier_matches_pipeline():
    texts = ["A gorgeous, witty film.", "Dull and far too long."]
    expected = transformers.pipeline("text-classification", resolve_model_path(SST2), device="cpu")(texts)
    assert clozekit.load(f"{SST2}@main", precision="fp32").predict(texts) == list(map(pytest.approx, expected))


@pytest.mark.parametrize("name", ADAPTER_MODELS)
def test_finetuned_adapter_model_matches_transformers(name, tmp_path):
    clozekit.finetune("classify", model=name, train=generate_classification_rows(24), out=tmp_path, steps=2)
    assert_loads_in_transformers(tmp_path, "classes", [Record(TEXTS[0]), Record(*TEXTS[1]), Record("a [SEP] <s>")])
    shutil.rmtree(tmp_path)


@pytest.mark.parametrize("name", [*MASKED_MODELS, *ADAPTER_MODELS])
def test_token_offsets_are_valid(name):
    tokenizer = clozekit.load_tokenizer(name)
    assert [token.start for token in tokenizer.tokenize("\x01hola world")][-1] == 6
    assert tokenizer.tokenize("\x01hola world")[-1].end == 11
    given(UNICODE_EDGE_CASE_TEXT)(lambda text: assert_valid_offsets(tokenizer, text))()


def test_xlm_roberta_pieces_and_offsets_match_sentencepiece():
    name = "FacebookAI/xlm-roberta-base"
    tokenizer = clozekit.load_tokenizer(name)
    reference = sentencepiece.SentencePieceProcessor(str(resolve_model_path(name) / "sentencepiece.bpe.model"))
    for text in ("ｶﾞﾗｽ", "ｶﾞｲﾄﾞ x", "㍿山田", "\x01hola mundo"):
        assert [token.piece for token in tokenizer.tokenize(text)] == reference.encode(text, out_type=str)
    assert tokenizer.tokenize("\x01hola mundo")[-1][2:] == (6, 11)
    assert tokenizer.tokenize("ｶﾞｲﾄﾞ x")[-2].end == 5


@pytest.mark.parametrize(
    "name", ["FacebookAI/roberta-base", "answerdotai/ModernBERT-base", "FacebookAI/xlm-roberta-base"]
)
@pytest.mark.parametrize("corpus_name", ["es/raw-eltec", "ko/raw-petitions"])
def test_prepared_ids_match_tokenized_lines(name, corpus_name, data_directory, tmp_path):
    clozekit.prepare(data_directory / corpus_name, tokenizer=name, out=tmp_path, limit=150)
    tokenizer = load_tokenizer(tmp_path)
    lines = [passage.text for passage in TextCorpus.from_patterns([data_directory / corpus_name], "utf-8", 150)]
    expected = transformers.AutoTokenizer.from_pretrained(tmp_path)(
        lines, add_special_tokens=False, split_special_tokens=True
    )
    assert PreparedCorpus.open(tmp_path, tokenizer).ids.tolist() == [
        token_id for ids in expected["input_ids"] for token_id in ids
    ]


def test_byte_level_tokens_keep_prefix_space_outside_offsets():
    tokens = clozekit.load_tokenizer("FacebookAI/roberta-base").tokenize("New York city")
    assert [token[1:] for token in tokens] == [("New", 0, 3), ("ĠYork", 4, 8), ("Ġcity", 9, 13)]


def test_published_padding_and_truncation_are_ignored():
    tokenizer = clozekit.load_tokenizer("sentence-transformers/all-MiniLM-L6-v2")
    assert [len(encoding.ids) for encoding in tokenizer.encode(["cat", "cat " * 300])] == [3, 302]


def test_qa_model_reproduces_reference_metrics(data_directory):
    model = "distilbert/distilbert-base-cased-distilled-squad"
    result = clozekit.evaluate(model, data_directory / "en/xquad/xquad.en.json", precision="fp32")
    assert (result["metrics"]["exact_match"], result["metrics"]["f1"]) == pytest.approx((0.7000, 0.8148), abs=0.003)


def test_ner_model_matches_pipeline(data_directory):
    model = "dslim/bert-base-NER"
    texts = [row.split("\t")[2] for row in (data_directory / "en/sib200/test.tsv").read_text("utf-8").splitlines()[1:]]
    pipeline = transformers.pipeline("ner", resolve_model_path(model), aggregation_strategy="first", device="cpu")
    expected = pipeline(texts)
    actual = clozekit.load(model, precision="fp32").predict(texts)
    assert sum(map(len, expected)) > 200
    assert [
        [(span["start"], span["end"], span["label"]) for span in prediction["entities"]] for prediction in actual
    ] == [[(span["start"], span["end"], span["entity_group"]) for span in entities] for entities in expected]
