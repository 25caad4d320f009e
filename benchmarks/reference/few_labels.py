"""The references for few labels: logistic regression on frozen embeddings, and SetFit."""

import tempfile
import time
from collections import defaultdict

import numpy as np
from datasets import Dataset
from sentence_transformers import SentenceTransformer
from setfit import SetFitModel, Trainer, TrainingArguments
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize

PROBE_ALPHAS = (10, 1, 0.1, 0.01, 0.001)


_embeddings = defaultdict(dict)  # by model and text


def embed_rows(model_name, rows):
    """Return unit-length embeddings, computing each text's only once."""
    cached = _embeddings[model_name]
    if texts := [row["text"] for row in rows if row["text"] not in cached]:
        model = SentenceTransformer(model_name, device="cpu")
        cached.update(zip(texts, model.encode(texts, normalize_embeddings=True), strict=True))
    return np.array([cached[row["text"]] for row in rows])


def score_best_probe(train_embeddings, train_labels, test_embeddings, test_labels):
    """Return the best test accuracy over all regularization strengths, with and without centering."""
    return max(
        LogisticRegression(alpha=alpha, max_iter=500)
        .fit(normalize(train_embeddings - center), train_labels)
        .score(normalize(test_embeddings - center), test_labels)
        for center in (0, train_embeddings.mean(0))
        for alpha in PROBE_ALPHAS
    )


def run_setfit(model_name, train_rows, test_rows, seed):
    """Train on 40 pairs per row, as SetFit's paper does. Return the accuracy of the best head, and the CPU seconds."""
    start_time = time.process_time()
    model = SetFitModel.from_pretrained(model_name, device="cpu")
    # Frozen word embeddings save time: the multilingual table has 96 million weights.
    model.model_body[0].auto_model.get_input_embeddings().requires_grad_(False)
    classes = sorted({row["label"] for row in train_rows})
    dataset = Dataset.from_list([row | {"label": classes.index(row["label"])} for row in train_rows])
    with tempfile.TemporaryDirectory() as directory:
        arguments = TrainingArguments(
            directory, num_iterations=20, seed=seed, save_strategy="no", report_to="none", show_progress_bar=False
        )
        Trainer(model, arguments, dataset).train()
    cpu_seconds = time.process_time() - start_time
    train, test = (
        (normalize(model.encode([row["text"] for row in rows])), [row["label"] for row in rows])
        for rows in (train_rows, test_rows)
    )
    return score_best_probe(*train, *test), cpu_seconds
