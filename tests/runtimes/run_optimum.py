"""Reads the directory of the exports and the inputs as JSON from stdin, and prints the outputs as JSON."""

import json
import sys

from optimum.onnxruntime import ORTModelForQuestionAnswering, ORTModelForSequenceClassification
from sentence_transformers import SentenceTransformer
from transformers import AutoTokenizer, pipeline

job = json.load(sys.stdin)
texts, questions = job["texts"], job["questions"]
classifier, embedder, answerer = (f"{job['directory']}/{name}" for name in ("classifier", "embedder", "answerer"))

model = ORTModelForSequenceClassification.from_pretrained(classifier)
classify = pipeline("text-classification", model=model, tokenizer=AutoTokenizer.from_pretrained(classifier))
pair_inputs = AutoTokenizer.from_pretrained(answerer)(questions, texts, padding=True, return_tensors="pt")
outputs = {
    "classes": classify(texts, batch_size=len(texts)),
    "embeddings": SentenceTransformer(embedder, backend="onnx").encode(texts).tolist(),
    "start_logits": ORTModelForQuestionAnswering.from_pretrained(answerer)(**pair_inputs).start_logits.tolist(),
}
print(json.dumps(outputs))
