import numpy as np
import pytest

from clozekit.modeling.embedding_interpolation import compute_interpolation_weights, interpolate_rows

MAPPING = [(0,), (1,), (2,), (3,), (4, 5), (), (4, 4, 5), ()]


def test_rows_combine_source_tokens_and_tokens_with_similar_contexts():
    # Tokens 0 and 4 occur between 2s, and tokens 1 and 5 between 3s. Tokens 6 and 7 do not occur.
    phrases = [[2] * 4 + [token_id] + [2] * 4 for token_id in (0, 4)]
    phrases += [[3] * 4 + [token_id] + [3] * 4 for token_id in (1, 5)]
    weights = compute_interpolation_weights(MAPPING, 6, np.repeat(phrases, 20, axis=0).ravel())
    rows = interpolate_rows(weights, np.eye(6, dtype=np.float32))
    assert np.array_equal(rows[:4], np.eye(4, 6))
    assert rows[4, 4:] == pytest.approx([0.35, 0.35])
    assert rows[5, 4:].tolist() == [0, 0]
    assert rows[4:6, :4].argmax(1).tolist() == [0, 1]
    assert rows.sum(1) == pytest.approx([1] * 8)
    assert rows[6] == pytest.approx([0, 0, 0, 0, 2 / 3, 1 / 3])
    assert rows[7] == pytest.approx([1 / 6] * 6)


def test_small_corpus_uses_only_source_tokens():
    weights = compute_interpolation_weights(MAPPING, 6, np.arange(8))
    assert weights.toarray()[4] == pytest.approx([0, 0, 0, 0, 0.5, 0.5])
