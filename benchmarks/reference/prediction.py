"""Runs a model on a file of rows with transformers, ONNX Runtime or OpenVINO, and prints its answers and times as JSON.

An answer is the argmax of the outputs, or an embedding's nearest other row. No spans or probabilities are computed.
"""

import json
import os
import sys
from functools import partial

import numpy as np
import transformers

from benchmarks.support.row_files import read_jsonl
from benchmarks.support.timing import measure_latency, measure_throughput

# OpenVINO and NNCF would send a usage event on import.
os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}

AUTO_CLASSES = {
    "classify": "AutoModelForSequenceClassification",
    "tag": "AutoModelForTokenClassification",
    "qa": "AutoModelForQuestionAnswering",
    "embed": "AutoModel",
}


def load_torch_model(job, **options):
    """Return a module from the tokenizer's tensors to a tuple of outputs."""
    import torch

    class OutputSelector(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = getattr(transformers, AUTO_CLASSES[job["task"]]).from_pretrained(job["model"], **options)

        def forward(self, inputs):
            return self.model(**inputs).to_tuple()[: 2 if job["task"] == "qa" else 1]

    return OutputSelector().eval()


def export_onnx(job):
    """Export in fp32, with eager attention, whose pattern both runtimes optimize."""
    import torch

    inputs = dict(load_tokenizer(job)(["a b c", "a"], padding=True, return_tensors="pt"))
    dynamic_shapes = ({name: {0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO} for name in inputs},)
    model = load_torch_model(job, attn_implementation="eager")
    program = torch.onnx.export(
        model, kwargs={"inputs": inputs}, input_names=list(inputs), dynamic_shapes=dynamic_shapes
    )
    program.save(job["output_path"], external_data=False)


def quantize_for_onnxruntime(job):
    """Quantize as ONNX Runtime's documentation recommends, with settings that are safe on any x86 CPU."""
    import onnx
    from onnxruntime.quantization import quantize_dynamic

    model = onnx.load(job["fp32_path"])
    model.graph.ClearField("value_info")  # the quantizer transposes weights without updating their stored shapes
    quantize_dynamic(model, job["output_path"], per_channel=True, reduce_range=True)


def quantize_for_openvino(job):
    """Quantize statically with NNCF's transformer mode, which includes SmoothQuant, calibrated on the job's rows."""
    import nncf
    import openvino

    tokenizer, rows = load_tokenizer(job), read_jsonl(job["file"])
    samples = [dict(tokenize_rows(tokenizer, [row], job, return_tensors="np")) for row in rows]
    model = openvino.Core().read_model(job["fp32_path"])
    model = nncf.quantize(model, nncf.Dataset(samples), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(rows))
    openvino.save_model(model, job["output_path"], compress_to_fp16=False)


def load_tokenizer(job):
    return transformers.AutoTokenizer.from_pretrained(job["tokenizer"])


def tokenize_rows(tokenizer, rows, job, **options):
    texts = [(row["question"], row["context"]) if job["task"] == "qa" else row["text"] for row in rows]
    return tokenizer(texts, truncation=True, max_length=job["max_length"], **options)


def build_onnxruntime_runner(job, performance_hint):
    import onnxruntime

    session_options = onnxruntime.SessionOptions()
    session_options.intra_op_num_threads = job["threads"]
    session = onnxruntime.InferenceSession(job["graph_path"], session_options)
    return lambda batches: (session.run(None, batch) for batch in batches)


def build_openvino_runner(job, performance_hint):
    import openvino

    settings = {"PERFORMANCE_HINT": performance_hint, "INFERENCE_NUM_THREADS": job["threads"]}
    queue, outputs = openvino.AsyncInferQueue(openvino.Core().compile_model(job["graph_path"], "CPU", settings)), {}
    queue.set_callback(lambda request, index: outputs.update({index: list(request.results.values())}))

    def run_batches(batches):
        for index, batch in enumerate(batches):
            queue.start_async(batch, index)
        queue.wait_all()
        return [outputs.pop(index) for index in range(len(batches))]

    return run_batches


def build_torch_runner(job, performance_hint):
    import torch

    torch.set_num_threads(job["threads"])
    model = load_torch_model(job, dtype=job["dtype"], attn_implementation=job["attention"])

    @torch.inference_mode()
    def run_batch(batch):
        return [x.float().numpy() for x in model({name: torch.from_numpy(array) for name, array in batch.items()})]

    return partial(map, run_batch)


def decode_outputs(task, outputs, mask):
    """Return the answer of one row, or its embedding."""
    match task:
        case "classify":
            return int(outputs[0].argmax())
        case "tag":
            return outputs[0][mask].argmax(axis=1).tolist()
        case "qa":
            return [int(logits[mask].argmax()) for logits in outputs]
    embedding = outputs[0][mask].mean(axis=0)
    return embedding / np.linalg.norm(embedding)


def predict_sorted_rows(job, tokenizer, run_batches, batch_size, rows):
    """Call `run_batches` on padded batches of rows that are sorted by length."""
    encoded, answers = tokenize_rows(tokenizer, rows, job), [None] * len(rows)
    order = np.argsort([len(ids) for ids in encoded["input_ids"]])
    groups = [order[start : start + batch_size] for start in range(0, len(rows), batch_size)]
    unpadded_batches = [
        {name: [values[index] for index in group] for name, values in encoded.items()} for group in groups
    ]
    batches = [dict(tokenizer.pad(batch, return_tensors="np")) for batch in unpadded_batches]
    for group, batch, outputs in zip(groups, batches, run_batches(batches), strict=True):
        for index, mask, *row_outputs in zip(group, batch["attention_mask"], *outputs, strict=True):
            answers[index] = decode_outputs(job["task"], row_outputs, mask > 0)
    return answers


def find_nearest_rows(embeddings):
    similarities = np.array(embeddings) @ np.array(embeddings).T
    np.fill_diagonal(similarities, -np.inf)
    return similarities.argmax(axis=1).tolist()


def measure_sorted_batches(job):
    """Return the result of the fastest of `batch_sizes`, and optionally the latency of single rows."""
    builders = {"onnxruntime": build_onnxruntime_runner, "openvino": build_openvino_runner, "torch": build_torch_runner}
    build_runner, rows = builders[job["backend"]], read_jsonl(job["file"])
    predict_rows, run_batches = partial(predict_sorted_rows, job, load_tokenizer(job)), build_runner(job, "THROUGHPUT")
    results = [
        measure_throughput(partial(predict_rows, run_batches, batch_size), rows) | {"batch_size": batch_size}
        for batch_size in job["batch_sizes"]
    ]
    result = min(results, key=lambda result: result[job["clock"]])
    if job["task"] == "embed":
        result["answers"] = find_nearest_rows(result["answers"])
    if job["measures_latency"]:
        result["latency"] = measure_latency(partial(predict_rows, build_runner(job, "LATENCY"), 1), rows)
    return result


def measure_pipeline(job):
    """Time a classification pipeline with its defaults. It is slow, so it gets every fifth row."""
    pipeline = transformers.pipeline("text-classification", job["model"], device="cpu")
    predict_texts, texts = partial(pipeline, truncation=True), [row["text"] for row in read_jsonl(job["file"])[::5]]
    return measure_throughput(predict_texts, texts) | {
        "answers": None,
        "latency": measure_latency(predict_texts, texts),
    }


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    functions = export_onnx, quantize_for_onnxruntime, quantize_for_openvino, measure_sorted_batches, measure_pipeline
    print(json.dumps({function.__name__: function for function in functions}[job["function"]](job)))
