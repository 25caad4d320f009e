"""Runs an export's standard graph in plain ONNX Runtime."""

import numpy as np
import torch
import transformers

from clozekit.inference.onnx_backend import import_onnxruntime
from support.parity import assert_close
from support.samples import AUTO_CLASSES

TEXTS = ["el pan de hoy", "東京大学 piña 한국 김치 is the match.", "gol"]
SECOND_TEXTS = ["the soup", "hoy", "el año de lluvia"]
_OUTPUT_NAMES = {"answers": ["start_logits", "end_logits"], "embedding": ["last_hidden_state", "sentence_embedding"]}


def run_standard_graph(export_directory, inputs):
    """Return the outputs by name. ONNX Runtime raises an error unless `inputs` has exactly the graph's inputs."""
    session = import_onnxruntime("A test", "onnxruntime").InferenceSession(export_directory / "onnx/model.onnx")
    arrays = session.run(None, {name: np.asarray(values) for name, values in inputs.items()})
    return {output.name: torch.from_numpy(array) for output, array in zip(session.get_outputs(), arrays, strict=True)}


def assert_standard_graph_matches_transformers(export_directory, model_directory, head_name, tolerance=1e-4):
    """Compare padded batches of texts and of pairs with transformers' outputs for each row alone."""
    reference = AUTO_CLASSES.get(head_name, transformers.AutoModel).from_pretrained(model_directory)
    tokenizer = transformers.AutoTokenizer.from_pretrained(export_directory)
    for columns, padding_options in [
        ([TEXTS], {"padding": True}),
        ([TEXTS, SECOND_TEXTS], {"padding": "max_length", "max_length": 44}),
        ([TEXTS, SECOND_TEXTS], {"padding": True, "padding_side": "left"}),
        ([TEXTS[:1]], {}),
    ]:
        inputs = tokenizer(*columns, **padding_options, return_tensors="pt")
        if head_name == "choices":  # the texts are the choices of one row
            inputs = {name: values[None] for name, values in inputs.items()}
            if "padding_side" not in padding_options:
                with torch.no_grad():
                    expected = reference(**inputs).logits
                assert_close(run_standard_graph(export_directory, inputs)["logits"], expected, "logits", tolerance)
            continue
        outputs = run_standard_graph(export_directory, inputs)
        assert list(outputs) == _OUTPUT_NAMES.get(head_name, ["logits"])
        outputs.pop("sentence_embedding", None)  # transformers has no such output
        for index, mask in enumerate(inputs["attention_mask"].bool()):
            with torch.no_grad():
                expected = reference(**{name: values[index, mask][None] for name, values in inputs.items()})
            for name, values in outputs.items():
                actual = values[index] if head_name == "classes" else values[index, mask]
                assert actual.shape == expected[name][0].shape
                assert_close(actual, expected[name][0], name, tolerance)
