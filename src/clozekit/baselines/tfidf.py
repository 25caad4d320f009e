"""Baselines on the TF-IDF of character n-grams, which need no segmenter for any script."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from clozekit.baselines.interface import get_max_features
from clozekit.schemas.records import Record

TextRows = Iterable[Sequence[str]]  # the same number of text fields in each row


def fit_tfidf_cosine(train: Sequence[Record]) -> Callable[[Sequence[Record]], list[float]]:
    """Return a function that computes the cosine between the two texts of each record."""
    vectorizer = _fit_vectorizer([text for record in train for text in (record.text, str(record.text2))])

    def compute_cosines(records: Sequence[Record]) -> list[float]:
        first = vectorizer.transform(record.text for record in records)
        second = vectorizer.transform(record.text2 for record in records)
        return list(first.multiply(second).sum(axis=1).A1.tolist())

    return compute_cosines


def fit_tfidf_ridge(train: Sequence[Record]) -> Callable[[Sequence[Record]], list[float]]:
    """Fit a ridge regression, and return a function that predicts the score of each record's text."""
    from sklearn.linear_model import Ridge

    texts = [record.text for record in train]
    vectorizer = _fit_vectorizer(texts)
    regressor = Ridge().fit(vectorizer.transform(texts), [record.score for record in train])
    return lambda records: list(regressor.predict(vectorizer.transform(record.text for record in records)).tolist())


def fit_tfidf_svm(
    train_rows: Sequence[Sequence[str]], targets: Iterable[Iterable[str]], labels: Sequence[str]
) -> Callable[[TextRows], np.ndarray]:
    """Fit one-vs-rest SVMs, and return a function that computes margins of shape [rows, labels].

    The vocabulary comes from the first two fields of each row.
    """
    from sklearn.multiclass import OneVsRestClassifier
    from sklearn.preprocessing import MultiLabelBinarizer
    from sklearn.svm import LinearSVC

    vectorizer = _fit_vectorizer([text for row in train_rows for text in row[:2]], len(labels))

    def extract_features(rows: TextRows) -> Any:
        return _concatenate_fields([vectorizer.transform(texts) for texts in zip(*rows, strict=True)])

    indicators = MultiLabelBinarizer(classes=labels, sparse_output=True).fit_transform(targets)
    is_absent = np.asarray(indicators.sum(axis=0)).ravel() == 0
    classifier = OneVsRestClassifier(LinearSVC(random_state=0)).fit(extract_features(train_rows), indicators)

    def compute_margins(rows: TextRows) -> np.ndarray:
        features = extract_features(rows)
        margins: np.ndarray = classifier.decision_function(features).reshape(features.shape[0], -1)
        margins[:, is_absent] = margins.min() - 1
        return margins

    return compute_margins


def compute_tfidf_features(rows: Sequence[Sequence[str]], class_count: int) -> Any:
    """Return a sparse matrix with the n-grams of each row's fields. A repeated text is vectorized once."""
    text_indices = {text: index for index, text in enumerate(dict.fromkeys(text for row in rows for text in row))}
    vectors = _fit_vectorizer(list(text_indices), class_count).transform(text_indices).astype(np.float32)
    return _concatenate_fields([vectors[[text_indices[text] for text in texts]] for texts in zip(*rows, strict=True)])


def _concatenate_fields(blocks: Sequence[Any]) -> Any:
    """Concatenate the sparse features of each field and, for a pair, their absolute difference."""
    from scipy import sparse

    return sparse.hstack([*blocks, abs(blocks[0] - blocks[1])] if len(blocks) == 2 else blocks, format="csr")


def _fit_vectorizer(texts: Sequence[str], class_count: int = 1) -> Any:
    from sklearn.feature_extraction.text import TfidfVectorizer

    max_features = get_max_features(class_count)
    return TfidfVectorizer(analyzer="char", ngram_range=(1, 3), sublinear_tf=True, max_features=max_features).fit(texts)
