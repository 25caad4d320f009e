"""Every file of a published model that affects its output is applied or rejected."""

import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from fastapi.testclient import TestClient
from support.model_files import build_module_list, update_json_file, update_tensors, write_json_files
from support.samples import save_random_model
from support.task_rows import generate_similarity_rows

import clozekit
from clozekit import ClozekitError
from clozekit.commands.serve import build_model_app
from clozekit.errors import format_flag
from clozekit.inference.embedding import embed_texts
from clozekit.schemas.manifest import TaskSpec
from clozekit.schemas.options import ServeOptions
from clozekit.tasks.base import EncodedRecord
from clozekit.tasks.bi_encoder import SiameseTask

MODEL_SETTINGS, MODULE_SETTINGS = "config_sentence_transformers.json", "sentence_bert_config.json"
PROMPT_SETTINGS = {"prompts": {"query": "el gol ", "document": "de "}, "default_prompt_name": "query"}
PAIR = {"text": "el pan", "text2": "de arroz"}
DENSE_MODULES = {"modules.json": build_module_list("Transformer", "Pooling", "Dense")}
DENSE_CONFIG, DENSE_SIZES = "2_Dense/config.json", {"in_features": 32, "out_features": 8}
SIGMOID = "torch.nn.modules.activation.Sigmoid"


@pytest.fixture(scope="module")
def source_directory(tokenizer_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("bi_encoder")
    save_random_model("bert", "words", tokenizer_directory, directory, num_hidden_layers=1)
    modules = build_module_list("Transformer", "Pooling")
    write_json_files(directory, {"modules.json": modules, "1_Pooling/config.json": {"pooling_mode": "mean"}})
    return directory


@pytest.fixture
def build_bi_encoder(source_directory, tmp_path):
    def copy_with_files(contents_by_name):
        directory = shutil.copytree(source_directory, tmp_path / "bi_encoder")
        write_json_files(directory, contents_by_name)
        return directory

    return copy_with_files


@pytest.fixture
def build_classifier(tokenizer_directory, tmp_path):
    def save_with_constant_logits(logits, **config):
        directory = save_random_model("bert", "classes", tokenizer_directory, tmp_path, num_labels=len(logits))
        head = {"classifier.weight": torch.zeros(len(logits), 32), "classifier.bias": torch.tensor(logits)}
        update_tensors(directory, lambda tensors: tensors.update(head))
        update_json_file(directory / "config.json", **config)
        return directory

    return save_with_constant_logits


def load_fp32(directory, **options):
    return clozekit.load(directory, precision="fp32", **options)


def compute_reference_embedding(directory, text):
    """Return the unnormalized mean of transformers' hidden states."""
    (encoded,) = clozekit.load_tokenizer(directory).encode([text])
    with torch.no_grad():
        outputs = transformers.AutoModel.from_pretrained(directory)(torch.tensor(encoded.ids)[None])
    return outputs.last_hidden_state[0].mean(0).numpy()


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize(
    ("file_name", "settings"),
    [
        (MODULE_SETTINGS, {"max_seq_length": 8}),
        ("sentence_roberta_config.json", {"max_seq_length": 8}),
        (MODULE_SETTINGS, {"max_seq_length": 20, "tokenizer_args": {"model_max_length": 8}}),
        ("tokenizer_config.json", {"model_max_length": 8, "tokenizer_class": "PreTrainedTokenizerFast"}),
    ],
)
def test_max_seq_length_is_the_default_max_length(build_bi_encoder, source_directory, file_name, settings, embed):
    directory, text = build_bi_encoder({file_name: settings}), "el pan de arroz " * 5
    prediction = load_fp32(directory, embed=embed).predict(text)
    assert prediction == load_fp32(source_directory, max_length=8).predict(text)
    assert prediction["truncated"] is True
    assert load_fp32(directory, max_length=40).task.spec.max_length == 40


@pytest.mark.parametrize("embed", [False, True])
def test_default_prompt_is_prepended_to_both_texts(build_bi_encoder, source_directory, embed):
    expected = load_fp32(source_directory, embed=embed).predict({key: f"el gol {text}" for key, text in PAIR.items()})
    assert load_fp32(build_bi_encoder({MODEL_SETTINGS: PROMPT_SETTINGS}), embed=embed).predict(PAIR) == expected


def test_every_window_starts_with_the_prompt(build_bi_encoder):
    directory = build_bi_encoder({MODEL_SETTINGS: PROMPT_SETTINGS})
    task = load_fp32(directory, max_length=12, stride=2).task
    (encoded,) = task.encode_records([task.probe_record._replace(text="de pan " * 20)])
    (prompt_ids,) = task.tokenize_texts(["el gol"])
    assert len(encoded.examples) > 2
    for example in encoded.examples:
        assert example.tokens["ids"][1 : 1 + len(prompt_ids)].tolist() == prompt_ids
        assert example.lengths[0] <= 12


def test_do_lower_case_lowercases_and_keeps_accents(build_bi_encoder, source_directory):
    directory, original = build_bi_encoder({MODULE_SETTINGS: {"do_lower_case": True}}), load_fp32(source_directory)
    assert load_fp32(directory).predict("EL PAN PIÑA") == original.predict("el pan piña") != original.predict("EL PAN")


@pytest.mark.parametrize("normalizes", [False, True])
@pytest.mark.parametrize(
    ("name", "compute_score"),
    [
        ("cosine", lambda first, second: first @ second / np.linalg.norm(first) / np.linalg.norm(second)),
        ("dot", np.dot),
        ("euclidean", lambda first, second: -math.dist(first, second)),
        ("manhattan", lambda first, second: -np.abs(first - second).sum()),
    ],
)
def test_similarity_function_and_truncate_dim(build_bi_encoder, name, compute_score, normalizes):
    modules = build_module_list("Transformer", "Pooling", *["Normalize"] * normalizes)
    settings = {"similarity_fn_name": name, "truncate_dim": 20}
    directory = build_bi_encoder({MODEL_SETTINGS: settings, "modules.json": modules})
    vectors = [compute_reference_embedding(directory, text) for text in PAIR.values()]
    expected = compute_score(*((vector / np.linalg.norm(vector) if normalizes else vector)[:20] for vector in vectors))
    assert load_fp32(directory).predict(PAIR)["score"] == pytest.approx(expected, abs=1e-4)
    model = load_fp32(directory, embed=True)
    assert compute_score(*map(np.array, model.predict(PAIR).values())) == pytest.approx(expected, abs=1e-4)
    assert np.linalg.norm(embed_texts(model, ["el pan"], iter)) == pytest.approx(1)


@pytest.mark.parametrize("embed", [False, True])
@pytest.mark.parametrize(
    ("contents_by_name", "message"),
    [
        ({"modules.json": build_module_list("MLMTransformer", "SpladePooling")}, "'SpladePooling'"),
        ({"modules.json": build_module_list("Transformer", "Dense")}, "'Dense'"),
        ({"modules.json": build_module_list("Transformer", "Normalize", "Pooling")}, "runs only"),
        ({"modules.json": [{"type": "custom_st.Transformer"}, *build_module_list("Pooling")]}, "custom_st"),
        ({"modules.json": [*build_module_list("Transformer"), {"type": "Pooling", "path": "other"}]}, "'other'"),
        ({"1_Pooling/config.json": {"pooling_mode": ["mean", "median"]}}, "pooling_mode is 'median'"),
        ({"modules.json": build_module_list("Transformer", "Pooling", "LayerNorm")}, "'LayerNorm'"),
        (DENSE_MODULES, "2_Dense/config.json is missing"),
        (DENSE_MODULES | {DENSE_CONFIG: DENSE_SIZES}, "2_Dense has no model.safetensors"),
        (DENSE_MODULES | {DENSE_CONFIG: {"in_features": 32}}, "has no out_features"),
        (DENSE_MODULES | {DENSE_CONFIG: DENSE_SIZES | {"in_features": 64}}, "preceding module outputs 32"),
        (DENSE_MODULES | {DENSE_CONFIG: DENSE_SIZES | {"activation_function": "torch.nn.PReLU"}}, "'PReLU'"),
        (DENSE_MODULES | {DENSE_CONFIG: DENSE_SIZES | {"module_input_name": "token_embeddings"}}, "token_embeddings"),
        ({MODEL_SETTINGS: {"model_type": "CrossEncoder"}}, "CrossEncoder with a Pooling module"),
        ({MODEL_SETTINGS: {"model_type": "SparseEncoder"}}, "SparseEncoder"),
        ({MODULE_SETTINGS: {"query_length": 8}}, "query_length"),
        ({MODEL_SETTINGS: {"similarity_fn_name": "maxsim"}}, "similarity_fn_name is 'maxsim'"),
        ({MODEL_SETTINGS: {"default_prompt_name": "title"}}, "not a key of prompts"),
        ({MODULE_SETTINGS: {"max_seq_length": "long"}}, "max_seq_length is 'long'"),
        ({MODULE_SETTINGS: {"config_args": {"num_hidden_layers": 1}}}, "config_args.num_hidden_layers"),
        ({MODULE_SETTINGS: {"transformer_task": "fill-mask"}}, "transformer_task"),
        ({MODULE_SETTINGS: {"modality_config": {"text": {"method": "get_text_features"}}}}, "modality_config"),
        ({"adapter_config.json": {"peft_type": "LORA"}}, "LoRA"),
        ({"adapter_model.safetensors": {}}, "LoRA"),
    ],
)
def test_unsupported_files_are_rejected_by_name(build_bi_encoder, contents_by_name, message, embed):
    with pytest.raises(ClozekitError, match=message):
        load_fp32(build_bi_encoder(contents_by_name), embed=embed)


@pytest.mark.parametrize("file_name", ["config_setfit.json", "model_head.pkl"])
def test_setfit_model_supports_only_embeddings(build_bi_encoder, file_name, tmp_path):
    directory = build_bi_encoder({file_name: {}})
    for run_command in (lambda: load_fp32(directory), lambda: clozekit.convert(directory, out=tmp_path / "out")):
        with pytest.raises(ClozekitError, match=r"SetFit.*head is unsupported"):
            run_command()
    assert "embedding" in load_fp32(directory, embed=True).predict("el pan")


def test_prompt_is_selected_in_python_the_command_line_and_the_server(build_bi_encoder, source_directory, run_cli):
    directory = build_bi_encoder({MODEL_SETTINGS: PROMPT_SETTINGS})
    model, expected = load_fp32(directory), load_fp32(source_directory).predict("de el pan")
    with TestClient(build_model_app(model, ServeOptions(model="-"))) as client:
        for name, value in [("prompt", "de "), ("prompt_name", "document")]:
            assert model.predict("el pan", **{name: value}) == expected
            assert client.post("/predict", json={"inputs": "el pan", name: value}).json() == {"results": [expected]}
            _, output, _ = run_cli(
                "predict", directory, "--input", "el pan", "--precision=fp32", format_flag(name), value
            )
            assert json.loads(output)["embedding"] == pytest.approx(expected["embedding"], abs=1e-4)
        for options, message in [
            ({"prompt_name": "documnet"}, "no prompt named 'documnet'"),
            ({"prompt": "de ", "prompt_name": "query"}, "either --prompt or --prompt-name"),
            ({"prompt": "de " * 100}, "no text fits"),
            ({"prompt": "\ud800"}, "unpaired surrogate"),
        ]:
            body = json.dumps({"inputs": "el pan", **options})
            response = client.post("/predict", content=body, headers={"Content-Type": "application/json"})
            assert response.status_code == 422
            assert message in response.json()["detail"]
    assert model.predict("el pan") != expected


def test_prompt_is_rejected_where_it_cannot_apply(source_directory, build_classifier):
    with pytest.raises(ClozekitError, match="stores no named prompts"):
        load_fp32(source_directory, prompt_name="query")
    with pytest.raises(ClozekitError, match="the task is classify"):
        load_fp32(build_classifier([1.0, 2.0]), prompt="query: ")


def test_earlier_bi_encoders_keep_their_windows_until_converted(build_bi_encoder, tmp_path):
    """Earlier versions stored no `truncation_side`, and stored a fine-tuned model's pooling mode in config.json."""
    source, text = build_bi_encoder({"1_Pooling/config.json": {"pooling_mode": "cls"}}), "el pan de arroz " * 40
    clozekit.convert(source, out=(stored := tmp_path / "stored"))
    update_json_file(stored / "clozekit.json", truncation_side=None)
    mean = np.array(load_fp32(source, stride=26).predict(text)["embedding"])
    expected = {"embedding": pytest.approx(mean / np.linalg.norm(mean), abs=1e-6)}
    assert load_fp32(stored).predict(text) == expected

    (stored / "modules.json").unlink()
    update_json_file(stored / "config.json", embedding_pooling="cls")
    update_json_file(stored / "clozekit.json", task="similarity", variant="siamese", score_range=[0, 5])
    assert load_fp32(stored).predict(text) == expected
    clozekit.convert(stored, out=tmp_path / "converted")
    converted = load_fp32(tmp_path / "converted")
    assert converted.predict(text)["truncated"] is True
    assert converted.predict("el pan") == load_fp32(stored).predict("el pan")


@pytest.mark.parametrize(("similarity_function", "is_ordered"), [("cosine", True), (None, False)])
def test_negative_cosines_keep_their_order_in_the_score_range(similarity_function, is_ordered):
    task = SiameseTask(TaskSpec(score_range=(0, 5), similarity_function=similarity_function))
    encoded = EncodedRecord(task.probe_record, [], decoding_context=1)
    low, high = (task.decode_prediction(encoded, {"embedding": np.array([[1, 0], [x, 1]])})["score"] for x in (-2, -1))
    assert 0 <= low <= high < 1e-5
    assert (low < high) == is_ordered


def test_settings_are_kept_by_convert_and_finetune(build_bi_encoder, tmp_path):
    settings = PROMPT_SETTINGS | {"similarity_fn_name": "dot"}
    directory = build_bi_encoder({MODEL_SETTINGS: settings, MODULE_SETTINGS: {"do_lower_case": True}})
    update_json_file(directory / "tokenizer_config.json", model_max_length=16)
    original, pair = load_fp32(directory), {"text": "EL PAN", "text2": "de arroz " * 20}
    clozekit.convert(directory, out=tmp_path / "converted")
    assert load_fp32(tmp_path / "converted").predict(pair) == pytest.approx(original.predict(pair), abs=1e-4)
    expected = np.array(original.predict("EL PAN")["embedding"])
    rows = generate_similarity_rows(20, 0)
    clozekit.finetune("similarity", model=directory, train=rows, out=tmp_path / "tuned", siamese=True, steps=1, lr=1e-9)
    actual = load_fp32(tmp_path / "tuned").predict("EL PAN")["embedding"]
    np.testing.assert_allclose(actual, expected / np.linalg.norm(expected), atol=1e-4)


@pytest.mark.parametrize(
    ("config", "contents_by_name", "expected"),
    [
        ({}, {}, 2),
        ({"sentence_transformers": {"activation_fn": SIGMOID}}, {}, 0.8808),
        ({"sbert_ce_default_activation_function": "torch.nn.Tanh"}, {}, 0.9640),
        ({"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}, {}, 2),
        ({}, {MODEL_SETTINGS: {"activation_fn": SIGMOID}, "modules.json": build_module_list("Transformer")}, 0.8808),
    ],
)
def test_cross_encoder_applies_its_activation(build_classifier, config, contents_by_name, expected):
    directory = build_classifier([2.0], **config)
    write_json_files(directory, contents_by_name)
    assert load_fp32(directory).predict(PAIR)["score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["torch.nn.ReLU", "custom.Sigmoid"])
def test_unsupported_activation_is_rejected(build_classifier, name):
    with pytest.raises(ClozekitError, match=f"activation_fn to '{name}'"):
        load_fp32(build_classifier([2.0], sentence_transformers={"activation_fn": name}))


def test_sigmoid_over_several_classes_is_multi_label(build_classifier):
    directory = build_classifier([4.0, 3.0, -4.0], sentence_transformers={"activation_fn": SIGMOID})
    assert load_fp32(directory).predict(PAIR)["labels"] == ["LABEL_0", "LABEL_1"]


def test_multi_label_option_overrides_a_missing_problem_type(build_classifier, source_directory):
    model = clozekit.load(build_classifier([4.0, 3.0, -4.0]), multi_label=True)
    assert model.predict("el pan")["labels"] == ["LABEL_0", "LABEL_1"]
    with pytest.raises(ClozekitError, match="--multi-label is for"):
        clozekit.load(source_directory, multi_label=True)


def test_published_reranker_takes_the_maximum_over_windows(build_classifier):
    task, logits = load_fp32(build_classifier([0.0])).task, {"classes": np.array([[3], [-11]], np.float32)}
    encoded, single_text = task.encode_records([task.probe_record._replace(text2="de"), task.probe_record])
    assert task.decode_prediction(encoded, logits) == {"score": 3}
    assert task.decode_prediction(single_text, logits) == {"score": -4}
    finetuned_task = type(task)(TaskSpec(task="similarity"))
    assert finetuned_task.decode_prediction(encoded, logits) == {"score": -4}


def test_unset_published_settings_are_not_serialized():
    assert list(TaskSpec().model_dump())[-1] == "holds_pairs"
