"""Out-of-fold predictions of kernel classifiers on frozen embeddings, and of a linear one on character n-grams."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from clozekit.arrays import Float64Array, FloatArray, IntArray, concatenate_ranges
from clozekit.baselines.tfidf import compute_tfidf_features

KERNEL_FOLD_COUNT = 10

_NGRAM_FOLD_COUNT = 5  # a divisor of KERNEL_FOLD_COUNT, because the solver is iterative and slow
_MAX_TRAINING_SAMPLES = 20_000
_LANDMARK_COUNT = 1500  # the rank of the approximate RBF kernel
_RIDGE_ALPHA = 1.0
_JITTER = 1e-3  # keeps the normal equations regular if two landmarks are equal
_CONCENTRATION = 10  # the inverse bandwidth of the density kernel, exp(concentration * cosine)
_CHUNK_SIZE = 1000  # rows of a kernel matrix


class Samples(NamedTuple):
    """Labelled rows or spans. Each field has one entry per sample."""

    embeddings: FloatArray
    texts: Sequence[Sequence[str]]  # the same number of text fields in each sample
    indicators: FloatArray  # [samples, classes]: 1 where the sample has the class
    folds: IntArray  # from `assign_folds`


def assign_folds(keys: Sequence[Hashable], strata: Sequence[Sequence[str]], seed: int) -> IntArray:
    """Return each row's leave-one-out fold. Rows with equal `keys` share a fold.

    Rows with equal `strata` have consecutive folds, so `folds % k` is a stratified k-fold split.
    """
    key_strata = dict(zip(keys, strata, strict=True))
    unique_keys = list(key_strata)
    shuffled_keys = [unique_keys[index] for index in np.random.default_rng(seed).permutation(len(unique_keys))]
    folds = {key: index for index, key in enumerate(sorted(shuffled_keys, key=lambda key: tuple(key_strata[key])))}
    return np.array([folds[key] for key in keys])


def find_trained_classes(samples: Samples) -> NDArray[np.bool_]:
    """Return, for each sample and class, whether the class occurs in the training folds of every classifier."""
    return find_classes_in_other_folds(samples.indicators > 0, samples.folds % _NGRAM_FOLD_COUNT)


def find_classes_in_other_folds(indicators: NDArray[np.bool_], folds: IntArray) -> NDArray[np.bool_]:
    """Return, for each row and class, whether a row of another fold has that class."""
    return np.array([indicators[folds != fold].any(axis=0) for fold in range(int(folds.max()) + 1)])[folds]


def predict_out_of_fold(samples: Samples, with_similarities: bool) -> FloatArray:
    """Return margins of shape [classifiers, samples, classes], from classifiers that were fitted on other folds.

    A ridge margin is near 0 for every improbable class. `with_similarities` adds two classifiers that also
    distinguish similar from unrelated classes. The cost of one is quadratic in the number of samples.
    """
    from sklearn.preprocessing import StandardScaler, normalize

    samples = samples._replace(embeddings=normalize(StandardScaler().fit_transform(samples.embeddings), copy=False))
    train, _ = sample_rare_targets_first(samples.indicators > 0, _MAX_TRAINING_SAMPLES, seed=0)
    classifiers = [_predict_kernel_ridge, _predict_ngram_ridge]
    if with_similarities:
        classifiers += [_predict_centroid_cosines, _predict_log_densities]
    return np.stack([predict(samples, train) for predict in classifiers])


def _predict_kernel_ridge(samples: Samples, train: IntArray) -> FloatArray:
    """Cross-validate a Nyström ridge regression, by subtracting each fold from the normal equations."""
    embeddings, _, indicators, folds = samples
    folds, landmarks = folds % KERNEL_FOLD_COUNT, np.random.default_rng(0).permutation(train)[:_LANDMARK_COUNT]

    def compute_kernel(rows: IntArray) -> Float64Array:
        return np.asarray(np.exp(embeddings[rows] @ embeddings[landmarks].T - 1), np.float64)

    fold_grams, fold_moments = [], []
    for fold in range(KERNEL_FOLD_COUNT):
        rows = train[folds[train] == fold]
        kernel = compute_kernel(rows)
        fold_grams.append(kernel.T @ kernel)
        fold_moments.append(kernel.T @ indicators[rows])
    gram = sum(fold_grams) + _RIDGE_ALPHA * compute_kernel(landmarks) + _JITTER * np.eye(len(landmarks))
    moments, margins = sum(fold_moments), np.zeros_like(indicators)
    for fold in range(KERNEL_FOLD_COUNT):
        weights = np.linalg.solve(gram - fold_grams[fold], moments - fold_moments[fold])
        for rows in _split_chunks(np.flatnonzero(folds == fold)):
            margins[rows] = compute_kernel(rows) @ weights
    return margins


def _predict_ngram_ridge(samples: Samples, train: IntArray) -> FloatArray:
    from sklearn.linear_model import Ridge

    _, texts, indicators, folds = samples
    features, folds = compute_tfidf_features(texts, indicators.shape[1]), folds % _NGRAM_FOLD_COUNT
    margins = np.zeros_like(indicators)
    for fold in np.unique(folds):
        fitted, held_out = train[folds[train] != fold], np.flatnonzero(folds == fold)
        regressor = Ridge(_RIDGE_ALPHA, solver="sparse_cg", tol=0.02).fit(features[fitted], indicators[fitted])
        margins[held_out] = regressor.predict(features[held_out]).reshape(len(held_out), -1)
    return margins


def _predict_centroid_cosines(samples: Samples, train: IntArray) -> FloatArray:
    from sklearn.preprocessing import normalize

    embeddings, _, indicators, folds = samples
    folds, margins = folds % KERNEL_FOLD_COUNT, np.zeros_like(indicators)
    for fold in np.unique(folds):
        fitted, is_held_out = train[folds[train] != fold], folds == fold
        margins[is_held_out] = embeddings[is_held_out] @ normalize(indicators[fitted].T @ embeddings[fitted]).T
    return margins


def _predict_log_densities(samples: Samples, train: IntArray) -> FloatArray:
    """Return each class's leave-one-out kernel density, as a logarithm on the scale of a cosine.

    Each class has one pseudo-sample with a cosine of 0, which defines the density of a class without samples.
    """
    embeddings, _, indicators, folds = samples
    train_embeddings, train_indicators, margins = embeddings[train], indicators[train], np.zeros_like(indicators)
    for rows in _split_chunks(np.arange(len(folds))):
        is_other_fold = folds[rows, None] != folds[train]
        kernel = np.exp(_CONCENTRATION * embeddings[rows] @ train_embeddings.T) * is_other_fold
        densities = (kernel @ train_indicators + 1) / (is_other_fold @ train_indicators + 1)
        margins[rows] = np.log(densities) / _CONCENTRATION
    return margins


def _split_chunks(rows: IntArray) -> list[IntArray]:
    return np.split(rows, range(_CHUNK_SIZE, len(rows), _CHUNK_SIZE))


def sample_rare_targets_first(indicators: NDArray[np.bool_], size: int, seed: int) -> tuple[IntArray, Float64Array]:
    """Return the sorted indices of up to `size` rows, undersampling the most frequent values of `indicators`.

    The second result has weights of mean 1 that restore the frequencies.
    """
    _, targets, counts = np.unique(np.packbits(indicators, axis=1), axis=0, return_inverse=True, return_counts=True)
    rng = np.random.default_rng(seed)
    if len(counts) > size:  # the sorted order would leave out every label set that has one of the first labels
        order = rng.permutation(len(counts))
        targets, counts = order[targets], counts[order.argsort()]
    by_target = np.lexsort((rng.random(len(targets)), targets))
    ranks_within_target = concatenate_ranges(np.zeros_like(counts), counts)
    rows = np.sort(by_target[np.argsort(ranks_within_target, kind="stable")[:size]])
    weights = counts[targets[rows]] / np.bincount(targets[rows])[targets[rows]]
    return rows, weights / weights.mean()
