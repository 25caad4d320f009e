"""Builds functions that recompute a metric on many bootstrap resamples at once."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np

from clozekit.arrays import Float64Array
from clozekit.metrics.classification import compute_matthews_correlation
from clozekit.metrics.label_counts import LabelCounts

BootstrapScorer = Callable[
    [Float64Array], Float64Array
]  # maps row counts of shape [resamples, rows] to one score per resample

COUNT_METRICS: dict[str, Callable[[LabelCounts], float]] = {
    **dict.fromkeys(["f1", "raw_text_f1"], LabelCounts.compute_micro_f1),
    **dict.fromkeys(["macro_f1", "character_macro_f1"], LabelCounts.compute_macro_f1),
    **dict.fromkeys(["accuracy", "recall"], LabelCounts.compute_recall),
    "precision": LabelCounts.compute_precision,
    "matthews": compute_matthews_correlation,
}


def build_mean_scorer(row_scores: Float64Array) -> BootstrapScorer:
    return lambda counts: counts @ row_scores / counts.sum(axis=1)


def build_index_scorer(metric: Callable[[np.ndarray], float]) -> BootstrapScorer:
    """Wrap a `metric` that takes the row indices of one resample."""
    return lambda counts: np.array([metric(np.arange(len(row)).repeat(row.astype(int))) for row in counts])


def build_count_scorer(row_counts: Sequence[LabelCounts], metric: Callable[[LabelCounts], float]) -> BootstrapScorer:
    """Wrap a `metric` of label counts. One sparse matrix product sums the rows' counts for all resamples."""
    from scipy import sparse

    labels = sorted({label for counts in row_counts for label in counts.get_labels()})
    label_ids = {label: index for index, label in enumerate(labels)}
    entries = [
        (count, counter_index * len(labels) + label_ids[label], row_index)
        for row_index, counts in enumerate(row_counts)
        for counter_index, counter in enumerate((counts.expected, counts.predicted, counts.true_positives))
        for label, count in counter.items()
    ]
    values, *coordinates = np.array(entries, np.int64).reshape(-1, 3).T
    matrix = sparse.csr_array((values, tuple(coordinates)), shape=(3 * len(labels), len(row_counts)))

    def build_counter(sums: list[int]) -> Counter[str]:
        return Counter({label: count for label, count in zip(labels, sums, strict=True) if count})

    def score_resamples(counts: Float64Array) -> Float64Array:
        resample_sums = (matrix @ counts.T).T.astype(np.int64).reshape(len(counts), 3, len(labels)).tolist()
        return np.array([metric(LabelCounts(*map(build_counter, sums))) for sums in resample_sums])

    return score_resamples
