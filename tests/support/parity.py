"""Assertions that compare clozekit with transformers."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.utils.rnn import pad_sequence

import clozekit
from clozekit.batching.batch import Batch
from clozekit.inference.predictor import iter_record_logits
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.inputs import InputBuilder
from clozekit.modeling.serialization.weights import load_network
from clozekit.schemas.records import Record
from support.samples import AUTO_CLASSES


def assert_close(actual, expected, name="", tolerance=1e-4):
    """Compare with an absolute `tolerance`, scaled by the largest magnitude in `expected` if that exceeds 1."""
    error = (actual.cpu().float() - expected).abs().max().item()
    assert error <= tolerance * max(1, expected.abs().max().item()), f"{name} differs by {error}"


def _extract_logits(outputs):
    return outputs["logits"] if "logits" in outputs else torch.stack([outputs.start_logits, outputs.end_logits], -1)


def compute_reference_logits(reference, examples, head_name):
    """Run a transformers model on one padded batch, and return its logits at the head's positions."""

    def pad_arrays(arrays, padding_value=0):
        return pad_sequence(list(map(torch.from_numpy, arrays)), batch_first=True, padding_value=padding_value)

    inputs = {
        "input_ids": pad_arrays([example.tokens["ids"] for example in examples], reference.config.pad_token_id),
        "attention_mask": pad_arrays([np.ones(len(example), int) for example in examples]),
    }
    if getattr(reference.config, "type_vocab_size", 0) > 1:
        inputs["token_type_ids"] = pad_arrays([example.tokens["segments"] for example in examples])
    logits = _extract_logits(reference(**inputs))
    if head_name == "classes":
        return logits
    return torch.cat(
        [logits[index, example.head_inputs[head_name].positions] for index, example in enumerate(examples)]
    )


def assert_same_logits_and_gradients(model_directory, head_name, examples, attention_type="grouped", device="cpu"):
    reference = AUTO_CLASSES[head_name].from_pretrained(model_directory, dtype=torch.float32).eval()
    config = ModelConfig.from_directory(model_directory)
    network = load_network(model_directory, config, head_name).eval().to(device)
    batch = Batch.concatenate(examples)
    targets = torch.from_numpy(batch.head_inputs[head_name].targets)
    inputs = InputBuilder(network.config, torch.device(device), attention_type)(batch)

    expected_logits = compute_reference_logits(reference, examples, head_name)
    assert_close(network.compute_logits(inputs)[head_name][: len(targets)], expected_logits, "logits")

    expected_loss = torch.nn.functional.cross_entropy(expected_logits, targets)
    loss = network(inputs)[head_name] / len(targets)
    assert_close(loss, expected_loss, "loss")
    expected_loss.backward()
    loss.backward()
    architecture = config.architecture
    gradients = {name: parameter.grad for name, parameter in reference.named_parameters(remove_duplicate=False)}
    if (decoder_bias := f"{architecture.decoder_module}.bias") in gradients:  # transformers uses this bias when untied
        gradients[architecture.get_tensor_names("heads.words.bias")[0]] = gradients[decoder_bias]
    for name, parameter in network.named_parameters():
        expected_gradient = torch.cat([gradients[tensor_name] for tensor_name in architecture.get_tensor_names(name)])
        assert_close(parameter.grad, expected_gradient, name)


def assert_loads_in_transformers(model_directory, head_name, records):
    """Assert that `from_pretrained` has no missing or unexpected keys, and gives the same token ids and logits."""
    reference, report = AUTO_CLASSES[head_name].from_pretrained(model_directory, output_loading_info=True)
    if reference.config.architectures == ["BertForPreTraining"]:
        _, report = transformers.AutoModelForPreTraining.from_pretrained(model_directory, output_loading_info=True)
    assert not any(report.values()), report
    tokenizer = transformers.AutoTokenizer.from_pretrained(model_directory)
    model = clozekit.load(model_directory, precision="fp32")
    if head_name == "words":
        records = [Record(record.text.replace("[MASK]", tokenizer.mask_token)) for record in records]
    encoded_records = model.task.encode_records(records)
    for index, logits in iter_record_logits(model.backend, encoded_records):
        record, (example,) = records[index], encoded_records[index].examples
        texts = (record.question, record.text) if head_name == "answers" else (record.text, record.text2)
        inputs = tokenizer(*texts, split_special_tokens=head_name != "words", return_tensors="pt")
        assert inputs["input_ids"][0].tolist() == example.tokens["ids"].tolist()
        with torch.no_grad():
            expected = _extract_logits(reference(**inputs))
        expected = expected if head_name == "classes" else expected[0, example.head_inputs[head_name].positions]
        assert_close(torch.from_numpy(logits[head_name]), expected, record.text)


def assert_same_weights(actual_directory, expected_directory, tolerance=1e-3):
    actual, expected = (load_file(f"{path}/model.safetensors") for path in (actual_directory, expected_directory))
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_close(actual[name], expected[name], name, tolerance)
