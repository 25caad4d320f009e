"""Bi-encoders and cross-encoders give the same outputs in clozekit and in sentence-transformers."""

import shutil

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from support.model_files import update_json_file, write_json_files
from support.samples import save_random_model
from support.snippets import assert_snippets_match_clozekit, read_card_snippets
from support.task_rows import generate_similarity_rows
from torch import nn

import clozekit
from clozekit.schemas.manifest import read_manifest
from clozekit.storage.hub import resolve_model_path

TEXTS = ["el pan", "El gol de arroz, y el niño", "", "de pan el gol " * 40 + "arroz"]
SPECIAL_TOKEN_TEXT = "el pan [SEP] de [MASK]"
PAIRS = [("el pan", "de arroz"), ("el gol de pan", "el gol"), ("de pan el gol " * 4, "arroz " * 4)]
PROMPTS = {"query": "el gol: ", "passage": "de "}
ALL_MODES = ["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
HIDDEN_SIZE = 32


@pytest.fixture(scope="module")
def encoder_directory(tokenizer_directory, tmp_path_factory):
    return save_random_model("bert", "words", tokenizer_directory, tmp_path_factory.mktemp("bert"), num_hidden_layers=1)


def save_bi_encoder(encoder_directory, output_directory, modes="mean", layers=(), include_prompt=True, **settings):
    transformer = Transformer(str(encoder_directory), max_seq_length=24)
    modules = [transformer, Pooling(HIDDEN_SIZE, modes, include_prompt), *layers]
    SentenceTransformer(modules=modules, **settings).save(str(output_directory), create_model_card=False)
    return output_directory


@pytest.fixture(scope="module")
def dense_directory(encoder_directory, tmp_path_factory):
    """A model that uses every supported module and setting."""
    torch.manual_seed(0)
    layers = [
        Dense(len(ALL_MODES) * HIDDEN_SIZE, 24),
        Normalize(),
        Dense(24, 24, bias=False, activation_function=nn.GELU(), use_residual=True),
        Dense(24, 16, activation_function=None, use_residual=True),
        Normalize(),
    ]
    settings = {"prompts": PROMPTS, "default_prompt_name": "query", "truncate_dim": 12}
    directory = tmp_path_factory.mktemp("dense")
    return save_bi_encoder(encoder_directory, directory, ALL_MODES[::-1], layers, include_prompt=False, **settings)


def compute_embeddings(directory, texts=TEXTS, **options):
    return np.array([row["embedding"] for row in clozekit.load(directory, precision="fp32", **options).predict(texts)])


def assert_same_embeddings(directory, reference_directory=None, texts=TEXTS, **prompt_options):
    expected = SentenceTransformer(str(reference_directory or directory), device="cpu").encode(texts, **prompt_options)
    np.testing.assert_allclose(compute_embeddings(directory, texts, **prompt_options), expected, atol=1e-4)


def assert_same_scores(directory, pairs=PAIRS):
    scores = [row["score"] for row in clozekit.load(directory, precision="fp32").predict(pairs)]
    np.testing.assert_allclose(scores, CrossEncoder(str(directory), device="cpu").predict(pairs), atol=1e-4)
    return scores


def finetune_similarity(model, output_directory, **options):
    rows = generate_similarity_rows(24, 0)
    clozekit.finetune("similarity", model=model, train=rows, out=output_directory, steps=2, **options)
    return output_directory


@pytest.mark.parametrize("include_prompt", [False, True])
@pytest.mark.parametrize("modes", ["cls", ALL_MODES])
def test_pooling_modes(encoder_directory, tmp_path, modes, include_prompt):
    directory = save_bi_encoder(encoder_directory, tmp_path, modes, include_prompt=include_prompt)
    assert_same_embeddings(directory, prompt="el gol: ")


@pytest.mark.parametrize("prompt_options", [{}, {"prompt_name": "passage"}, {"prompt": ""}])
def test_dense_modules_and_prompts(dense_directory, prompt_options):
    assert_same_embeddings(dense_directory, **prompt_options)


def test_files_of_earlier_versions(encoder_directory, tmp_path):
    directory = save_bi_encoder(encoder_directory, tmp_path / "source", ["cls", "mean"], [Dense(2 * HIDDEN_SIZE, 8)])
    flags = {"pooling_mode_mean_tokens": True, "pooling_mode_cls_token": True, "pooling_mode_max_tokens": False}
    contents_by_name = {
        "1_Pooling/config.json": {"word_embedding_dimension": HIDDEN_SIZE, **flags},
        "sentence_bert_config.json": {"max_seq_length": 12, "do_lower_case": True},
    }
    write_json_files(directory, contents_by_name)
    update_json_file(directory / "tokenizer_config.json", truncation_side="left")
    torch.save(load_file(directory / "2_Dense/model.safetensors"), directory / "2_Dense/pytorch_model.bin")
    (directory / "2_Dense/model.safetensors").unlink()
    clozekit.convert(directory, out=tmp_path / "converted")
    for clozekit_directory, reference_directory in [("source", "converted"), ("converted", "source")]:
        assert_same_embeddings(tmp_path / clozekit_directory, tmp_path / reference_directory)


def test_convert_and_export_keep_the_modules(dense_directory, tmp_path):
    clozekit.convert(dense_directory, out=tmp_path / "converted")
    assert_same_embeddings(dense_directory, tmp_path / "converted")
    assert_same_embeddings(tmp_path / "converted", texts=[SPECIAL_TOKEN_TEXT])
    clozekit.export(tmp_path / "converted", out=tmp_path / "exported")
    exported = clozekit.load(tmp_path / "exported", embed=True, prompt_name="passage").predict(TEXTS)
    expected = compute_embeddings(dense_directory, prompt_name="passage")
    np.testing.assert_allclose([row["embedding"] for row in exported], expected, atol=1e-4)
    # With the original's encoder, the export's modules and prompts give the original's embeddings.
    shutil.copy(dense_directory / "model.safetensors", tmp_path / "exported")
    assert_same_embeddings(dense_directory, tmp_path / "exported", texts=[*TEXTS, SPECIAL_TOKEN_TEXT])


def test_converted_model_card_has_the_snippets_of_its_task(dense_directory, tokenizer_directory, tmp_path):
    classifier = save_random_model("bert", "classes", tokenizer_directory, tmp_path / "classifier")
    for source, runtime in [(dense_directory, "sentence-transformers"), (classifier, "transformers")]:
        clozekit.convert(source, out=tmp_path / runtime)
        assert runtime in read_card_snippets(tmp_path / runtime)
        assert_snippets_match_clozekit(tmp_path / runtime)


def test_finetuning_keeps_and_trains_the_modules(dense_directory, tmp_path):
    directory = finetune_similarity(dense_directory, tmp_path, siamese=True, lr=1e-3)
    assert_same_embeddings(directory)
    assert_same_embeddings(directory, prompt_name="passage")
    original, tuned = (SentenceTransformer(str(path), device="cpu") for path in (dense_directory, directory))
    assert repr(tuned) == repr(original)
    assert (tuned.max_seq_length, tuned.truncate_dim, tuned.default_prompt_name) == (24, 12, "query")
    assert 0 < (tuned[2].linear.weight - original[2].linear.weight).abs().max() < 0.01


@pytest.mark.parametrize("model_type", ["roberta", "mpnet"])
def test_finetuned_bi_encoder(tokenizer_directory, tmp_path, model_type):
    base = save_random_model(model_type, "words", tokenizer_directory, tmp_path / "base", num_hidden_layers=2)
    directory = finetune_similarity(base, tmp_path / "tuned", siamese=True, prompt="de ")
    assert_same_embeddings(directory, texts=[*TEXTS, SPECIAL_TOKEN_TEXT])
    assert SentenceTransformer(str(directory), device="cpu").prompts["default"] == "de "


def test_bi_encoder_pretrained_by_clozekit_keeps_its_ranking(get_finetuned_directory):
    directory, texts = get_finetuned_directory("siamese"), [row["text"] for row in generate_similarity_rows(12, 7)]
    assert_same_embeddings(directory)
    reference = SentenceTransformer(str(directory), device="cpu")
    similarities = reference.similarity(reference.encode(TEXTS[0]), reference.encode(texts))[0]
    predictions = clozekit.load(directory, precision="fp32").predict([(TEXTS[0], text) for text in texts])
    assert np.argsort([row["score"] for row in predictions]).tolist() == similarities.argsort().tolist()


@pytest.mark.parametrize("prompt", [None, "el gol: "])
def test_finetuned_cross_encoder(tokenizer_directory, tmp_path, prompt):
    base = save_random_model("bert", "words", tokenizer_directory, tmp_path / "base", max_position_embeddings=400)
    directory = finetune_similarity(base, tmp_path / "tuned", prompt=prompt)
    assert max(assert_same_scores(directory, [*PAIRS, ("el pan", "de pan el gol " * 40)])) > 1


def test_score_without_windows_equals_the_library_score(encoder_directory, tmp_path):
    dev = [row | {"text": f"{'de pan el gol ' * 2}{row['text']}"} for row in generate_similarity_rows(12, 1)]
    finetune_similarity(encoder_directory, tmp_path, siamese=True, dev=dev, max_length=16, stride=4, precision="fp32")
    first, second = (
        SentenceTransformer(str(tmp_path), device="cpu").encode([row[key] for row in dev]) for key in ("text", "text2")
    )
    expected = np.corrcoef((first * second).sum(axis=1), [row["score"] for row in dev])[0, 1]
    assert read_manifest(tmp_path).result["ablations"]["without_windows"] == pytest.approx(expected, abs=1e-3)


def test_cross_encoder_activation(tokenizer_directory, tmp_path):
    source = save_random_model("bert", "classes", tokenizer_directory, tmp_path / "source", num_labels=1)
    CrossEncoder(str(source), device="cpu").save(str(tmp_path / "saved"), create_model_card=False)
    clozekit.convert(source, out=tmp_path / "converted")
    probabilities, logits = assert_same_scores(tmp_path / "saved"), assert_same_scores(tmp_path / "converted")
    np.testing.assert_allclose(probabilities, torch.tensor(logits).sigmoid(), atol=1e-4)
    update_json_file(tmp_path / "saved/config_sentence_transformers.json", activation_fn=None)
    assert assert_same_scores(tmp_path / "saved") == probabilities


@pytest.mark.checkpoints
@pytest.mark.parametrize(
    ("name", "prompt"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", None),
        ("sentence-transformers/all-mpnet-base-v2", None),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", None),
        ("intfloat/e5-small-v2", "query: "),
    ],
)
def test_published_bi_encoder(name, prompt, tmp_path):
    texts = ["What is the capital of Peru?", " 東京は日本の首都です。", "Lima is on the coast of the Pacific. " * 70]
    directory = resolve_model_path(name)
    assert_same_embeddings(directory, texts=texts, prompt=prompt)
    assert_same_embeddings(finetune_similarity(directory, tmp_path, siamese=True, prompt=prompt), texts=texts)


@pytest.mark.checkpoints
def test_published_reranker(tmp_path):
    pairs = [("What is the capital of Peru?", text) for text in ("Lima is the capital of Peru.", "Bread is baked.")]
    directory = resolve_model_path("cross-encoder/ms-marco-MiniLM-L6-v2")
    clozekit.convert(directory, out=tmp_path)
    assert assert_same_scores(directory, pairs) == assert_same_scores(tmp_path, pairs)
