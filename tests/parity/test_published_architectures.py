"""Compares published configs and tokenizer classes with transformers, using random weights."""

import json
import pickle

import pytest
import torch
import transformers
from hypothesis import given
from support.model_files import update_tensors
from support.parity import assert_close, assert_loads_in_transformers, compute_reference_logits
from support.published_configs import PADDING_FREE_MODELS, PUBLISHED_CONFIGS
from support.published_tokenizers import (
    write_camembert,
    write_deberta,
    write_gemma,
    write_llama,
    write_luke,
    write_phobert,
    write_roformer,
    write_tokenizer_config,
    write_wordpiece,
)
from support.samples import (
    UNICODE_EDGE_CASE_TEXT,
    generate_classification_rows,
    generate_entity_rows,
    generate_examples,
    generate_qa_rows,
    save_random_model,
)
from support.standard_graph import assert_standard_graph_matches_transformers

import clozekit
from clozekit import ClozekitError
from clozekit.batching.batch import Batch
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.inputs import InputBuilder
from clozekit.modeling.serialization.weights import build_network, load_network
from clozekit.schemas.records import Record

TOKENIZER_WRITERS = {
    "mmBERT-small": write_gemma,
    "ettin-encoder-17m": write_gemma,
    "camembert-base": write_camembert,
    "electra-small": write_wordpiece,
    "mdeberta-v3-base": write_deberta,
    "EuroBERT-210m": write_llama,
    "luke-base": write_luke,
    "roformer_chinese_base": write_roformer,
}
TINY_SHAPE = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 48}
TEXTS = ["el pan de hoy", "東京大学 piña 한국 김치 is the match.", "gol"]
RECORDS = [*map(Record, TEXTS), Record("el gol", "de hoy 野球")]


def save_published_model(settings, directory, weight_noise):
    """Save random weights with `settings` verbatim, including keys that transformers would drop or rename."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForMaskedLM.from_config(config, trust_remote_code=False).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * weight_noise)
    model.save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(settings))
    return model


def write_tiny_model(name, directory):
    directory.mkdir()
    TOKENIZER_WRITERS[name](directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(directory)
    settings = PUBLISHED_CONFIGS[name] | TINY_SHAPE
    settings |= {key: getattr(tokenizer, key) for key in settings if key.endswith("_token_id")}
    settings |= {key: 16 for key in ("embedding_size", "entity_vocab_size", "entity_emb_size") if key in settings}
    # LUKE's embedding matrix ends with <ent> and <ent2>, before the tokens that transformers appends.
    extra_row_counts = {"mdeberta-v3-base": 898, "luke-base": tokenizer.vocab_size + 2 - len(tokenizer)}
    settings["vocab_size"] = len(tokenizer) + extra_row_counts.get(name, 0)
    save_published_model(settings, directory, weight_noise=0.15)
    if name == "mdeberta-v3-base":
        suffixes = ["word_embeddings._weight", "position_embeddings._weight", "position_embeddings.weight"]
        names = [*(f"deberta.embeddings.{suffix}" for suffix in suffixes), "mask_predictions.classifier.weight"]
        update_tensors(directory, lambda tensors: tensors.update({name: torch.ones(2, 32) for name in names}))
    return directory


@pytest.fixture(scope="module", params=PUBLISHED_CONFIGS)
def model_directory(request, tmp_path_factory):
    return write_tiny_model(request.param, tmp_path_factory.mktemp("published") / request.param)


@pytest.mark.checkpoints
@pytest.mark.parametrize("name", PUBLISHED_CONFIGS)
def test_logits_match_transformers_at_published_size(name, tmp_path):
    reference = save_published_model(PUBLISHED_CONFIGS[name], tmp_path, weight_noise=0.01)
    examples = generate_examples([200, 31, 7], "words", 1000, 1000)
    network = load_network(tmp_path, ModelConfig.from_directory(tmp_path), "words").eval()
    attention_type = "padded" if network.config.uses_adapter else "grouped"
    inputs = InputBuilder(network.config, torch.device("cpu"), attention_type)(Batch.concatenate(examples))
    with torch.no_grad():
        expected = compute_reference_logits(reference, examples, "words")
        assert_close(network.compute_logits(inputs)["words"][: len(expected)], expected)
    (tmp_path / "model.safetensors").unlink()


def test_masked_lm_logits_match_transformers(model_directory):
    model = clozekit.load(model_directory, precision="fp32")
    assert model.backend.network.config.uses_adapter == (model_directory.name not in PADDING_FREE_MODELS)
    reference = transformers.AutoModelForMaskedLM.from_pretrained(model_directory, trust_remote_code=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    ids = tokenizer(f"el pan{tokenizer.mask_token}", return_tensors="pt")["input_ids"]
    (example,) = model.task.encode_records([Record("el pan [MASK]")])[0].examples
    assert example.tokens["ids"].tolist() == ids[0].tolist()
    expected = reference(ids)["logits"][ids == tokenizer.mask_token_id]
    assert_close(torch.from_numpy(model.backend.compute_logits(example)["words"]), expected)


def test_classifier_loads_in_transformers_and_exports(model_directory, tmp_path):
    expected_ids = transformers.AutoTokenizer.from_pretrained(model_directory)(TEXTS)["input_ids"]
    assert [
        encoding.ids.tolist() for encoding in clozekit.load_tokenizer(model_directory).encode(TEXTS)
    ] == expected_ids
    clozekit.finetune(
        "classify", model=model_directory, train=generate_classification_rows(30), out=tmp_path / "model", steps=2
    )
    assert_loads_in_transformers(tmp_path / "model", "classes", RECORDS)
    if model_directory.name in ("electra-small", "mdeberta-v3-base", "EuroBERT-210m", "roformer_chinese_base"):
        result = clozekit.export(
            tmp_path / "model", out=tmp_path / "int8", int8=True, dev=generate_classification_rows(30, 1)
        )
        assert 0 < result["output_error"] < 0.1
        assert b"MatMulIntegerToFloat" in (tmp_path / "int8/onnx/model.onnx").read_bytes()
        assert_standard_graph_matches_transformers(tmp_path / "int8", tmp_path / "model", "classes", tolerance=0.1)
        assert len(clozekit.load(tmp_path / "int8").predict(TEXTS)) == len(TEXTS)


def test_convert_pretrain_finetune_and_evaluate_succeed(model_directory, corpus_path, tmp_path):
    converted, continued = tmp_path / "converted", tmp_path / "continued"
    clozekit.convert(model_directory, out=converted)
    assert clozekit.load(converted).predict("el [MASK]") == clozekit.load(model_directory).predict("el [MASK]")
    clozekit.pretrain(corpus_path, model=converted, out=continued, steps=2, max_length=32, next_sentence=True)
    assert "is_next" in clozekit.load(continued).predict({"text": "el pan", "text2": "de hoy"})
    for task, rows in (("tag", generate_entity_rows(30)), ("qa", generate_qa_rows(30))):
        result = clozekit.finetune(task, model=continued, train=rows, dev=rows[:5], out=tmp_path / task, steps=2)
        assert clozekit.evaluate(tmp_path / task, rows[:5])["metrics"] == pytest.approx(result["dev"]["metrics"])


def test_custom_head_converges_and_fails_to_load_in_transformers(tmp_path):
    model_directory, rows = write_tiny_model("EuroBERT-210m", tmp_path / "source"), generate_qa_rows(200)
    clozekit.finetune(
        "qa", model=model_directory, train=rows, out=tmp_path / "qa", steps=150, lr=3e-3, exact_spans=False
    )
    assert clozekit.evaluate(tmp_path / "qa", generate_qa_rows(40, 1))["metrics"]["f1"] > 0.7
    with pytest.raises(ValueError, match="Unrecognized configuration class"):
        transformers.AutoModelForQuestionAnswering.from_pretrained(tmp_path / "qa")


def test_luke_entity_embeddings_are_frozen(tmp_path):
    model_directory = write_tiny_model("luke-base", tmp_path / "source")
    network = load_network(
        model_directory,
        ModelConfig.from_directory(model_directory).with_head("classes", "ab"),
        "classes",
        new_head_seed=0,
    )
    frozen_names = [name for name, parameter in network.named_parameters() if not parameter.requires_grad]
    assert "model.luke.entity_embeddings.entity_embeddings.weight" in frozen_names
    assert all(".entity_embeddings." in name for name in frozen_names)


@pytest.mark.parametrize(
    ("update", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"), "lack 'model.layers.1.mlp.up_proj.weight'"),
        (lambda tensors: tensors.update({"model.norm.weight": torch.ones(2)}), "'model.norm.weight', or their shapes"),
        (
            lambda tensors: tensors.update({"model.layers.2.scale": torch.ones(2)}),
            "no parameter for 'model.layers.2.scale'",
        ),
        (lambda tensors: tensors.pop("lm_head.weight"), "lack 'lm_head.weight'"),
    ],
)
def test_adapter_reports_mismatched_weights(update, message, tmp_path):
    update_tensors(model_directory := write_tiny_model("EuroBERT-210m", tmp_path / "source"), update)
    with pytest.raises(ClozekitError, match=message):
        clozekit.load(model_directory)


@pytest.mark.parametrize("model_type", ["bert", "roformer"])
def test_nonstandard_head_is_rejected_for_inference_and_replaced_in_finetuning(
    model_type, tokenizer_directory, tmp_path
):
    model_directory = save_random_model(model_type, "tags", tokenizer_directory, tmp_path / "source")
    update_tensors(model_directory, lambda tensors: tensors.update({"crf.transitions": torch.ones(3, 3)}))
    with pytest.raises(ClozekitError, match=r"no parameter for 'crf\.transitions'"):
        clozekit.load(model_directory)
    assert clozekit.finetune(
        "classify", model=model_directory, train=generate_classification_rows(30), out=tmp_path / "out", steps=1
    )["steps"]


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("bert", {"hidden_act": "mish"}),
        ("ernie", {"use_task_id": True}),
        ("modernbert", {"rope_scaling": {"rope_type": "linear", "factor": 4.0}}),
    ],
)
def test_unimplemented_setting_selects_adapter(model_type, changes, tokenizer_directory, tmp_path):
    model_directory = save_random_model(model_type, "classes", tokenizer_directory, tmp_path, **changes)
    assert ModelConfig.from_directory(model_directory).uses_adapter
    assert_loads_in_transformers(model_directory, "classes", RECORDS)


@pytest.mark.parametrize("model_type", ["electra", "roformer"])
def test_embedding_projection_is_ignored_only_if_sizes_are_equal(model_type, tokenizer_directory, tmp_path):
    name = f"{model_type}.embeddings_project.weight"
    model_directory = save_random_model(model_type, "words", tokenizer_directory, tmp_path / "wide", embedding_size=32)
    expected = clozekit.load(model_directory).predict("el [MASK]")
    update_tensors(model_directory, lambda tensors: tensors.update({name: torch.ones(32, 32)}))
    assert clozekit.load(model_directory).predict("el [MASK]") == expected
    model_directory = save_random_model(
        model_type, "words", tokenizer_directory, tmp_path / "narrow", embedding_size=16
    )
    update_tensors(model_directory, lambda tensors: tensors.pop(name))
    with pytest.raises(ClozekitError, match=f"lack '{name}'"):
        clozekit.load(model_directory)


@pytest.mark.parametrize(
    ("model_name", "tensor_name"),
    [
        ("roformer_chinese_base", "roformer.encoder.embed_positions.weight"),
        ("luke-base", "luke.encoder.layer.0.attention.self.w2e_query.weight"),
    ],
)
def test_constant_or_unused_tensor_may_be_missing(model_name, tensor_name, tmp_path):
    model_directory = write_tiny_model(model_name, tmp_path / "source")
    update_tensors(model_directory, lambda tensors: tensors.pop(tensor_name))
    clozekit.finetune(
        "classify", model=model_directory, train=generate_classification_rows(30), out=tmp_path / "out", steps=1
    )
    assert_loads_in_transformers(tmp_path / "out", "classes", RECORDS)


def test_pretraining_preserves_python_tokenizer(corpus_path, tmp_path):
    (model_directory := tmp_path / "tokenizer").mkdir()
    write_phobert(model_directory)
    clozekit.pretrain(
        corpus_path, tokenizer=model_directory, out=tmp_path / "out", layers=1, width=32, steps=1, max_length=32
    )
    expected_ids = clozekit.load_tokenizer(model_directory).encode_to_ids(TEXTS)
    assert clozekit.load(tmp_path / "out").tokenizer.encode_to_ids(TEXTS) == expected_ids


def test_untied_embeddings_stay_untied_after_pretraining(model_type, corpus_path, tokenizer_directory, tmp_path):
    model_directory = save_random_model(
        model_type, "words", tokenizer_directory, tmp_path / "source", tie_word_embeddings=False
    )
    clozekit.convert(model_directory, out=tmp_path / "converted")
    clozekit.pretrain(corpus_path, model=tmp_path / "converted", out=tmp_path / "out", steps=2, max_length=32)
    assert_loads_in_transformers(tmp_path / "out", "words", [Record("el [MASK] de hoy")])
    reference = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")
    assert (reference.get_input_embeddings().weight - reference.get_output_embeddings().weight).abs().mean() > 0.1


def test_untied_decoder_from_transformers_4_uses_head_bias(tokenizer_directory, tmp_path):
    model_directory = save_random_model("bert", "words", tokenizer_directory, tmp_path, tie_word_embeddings=False)
    expected = clozekit.load(model_directory).predict("el [MASK]")
    update_tensors(
        model_directory,
        lambda tensors: tensors.update({"cls.predictions.bias": tensors.pop("cls.predictions.decoder.bias")}),
    )
    assert clozekit.load(model_directory).predict("el [MASK]") == expected


def test_padding_sensitive_predictions_are_independent_of_batching(tokenizer_directory, tmp_path):
    model_directory = save_random_model(
        "convbert", "classes", tokenizer_directory, tmp_path / "source", embedding_size=32
    )
    assert_loads_in_transformers(model_directory, "classes", RECORDS)
    clozekit.export(model_directory, out=tmp_path / "export")
    expected = [
        pytest.approx(clozekit.load(model_directory, precision="fp32").predict(text), abs=1e-5) for text in TEXTS
    ]
    assert clozekit.load(tmp_path / "export", threads=1).predict(TEXTS) == expected


def test_new_adapter_has_no_uninitialized_bias():
    config = ModelConfig({"model_type": "fnet", "vocab_size": 50, **TINY_SHAPE}, "test")
    torch.use_deterministic_algorithms(True)  # fills new tensors with NaN
    try:
        network = build_network(config, "words", seed=0)
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(parameter.isfinite().all() for parameter in network.parameters())


def test_character_level_model_supports_finetuning(tmp_path):
    config = transformers.CanineConfig(**TINY_SHAPE, num_hash_buckets=64, max_position_embeddings=64)
    transformers.CanineModel(config).save_pretrained(tmp_path / "source")
    write_tokenizer_config(tmp_path / "source", "CanineTokenizer")
    clozekit.finetune(
        "classify", model=tmp_path / "source", train=generate_classification_rows(30), out=tmp_path / "out", steps=2
    )
    assert_loads_in_transformers(tmp_path / "out", "classes", RECORDS)
    assert "label" in clozekit.load(tmp_path / "out").predict("a")


@pytest.mark.parametrize("write_tokenizer", [write_phobert, write_roformer])
def test_python_tokenizer_gives_reference_ids_and_exact_offsets(write_tokenizer, tmp_path):
    write_tokenizer(tmp_path)
    reference = transformers.AutoTokenizer.from_pretrained(tmp_path)
    tokenizer = pickle.loads(pickle.dumps(clozekit.load_tokenizer(tmp_path)))
    assert [encoding.ids.tolist() for encoding in tokenizer.encode(TEXTS)] == reference(TEXTS)["input_ids"]
    text = " el  😀 de\tq"
    assert [text[token.start : token.end] for token in tokenizer.tokenize(text)] == text.split()
    assert reference.sep_token_id not in tokenizer.encode_to_ids([f"el {reference.sep_token} pan"])[0]
    with pytest.raises(ClozekitError, match="runs in transformers"):
        clozekit.prepare(tmp_path / "vocab.txt", tokenizer=tmp_path, lowercase=True, out=tmp_path.with_name("corpus"))

    @given(UNICODE_EDGE_CASE_TEXT)
    def assert_spans_are_sorted(text):
        spans = [(token.start, token.end) for token in tokenizer.tokenize(text)]
        assert spans == sorted(spans)
        assert all(0 <= start <= end <= len(text) for start, end in spans)

    assert_spans_are_sorted()


@pytest.mark.parametrize("has_manifest", [False, True])
def test_newer_tokenizer_format_is_reported(has_manifest, tokenizer_directory, tmp_path):
    for name in ["tokenizer_config.json", "clozekit.json"][: 1 + has_manifest]:
        (tmp_path / name).write_bytes((tokenizer_directory / name).read_bytes())
    tokenizer_json = json.loads((tokenizer_directory / "tokenizer.json").read_bytes()) | {"version": "2.0"}
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer_json, sort_keys=True))
    with pytest.raises(ClozekitError, match=r"format version 2\.0, which tokenizers 1\.0 and later write"):
        clozekit.load_tokenizer(tmp_path)
