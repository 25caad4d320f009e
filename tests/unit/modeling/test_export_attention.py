import numpy as np
import pytest
import torch

from clozekit.batching.batch import Batch
from clozekit.batching.flat import build_onnx_inputs
from clozekit.modeling.attention import PaddedAttention
from clozekit.modeling.export_attention import ExportAttention

LENGTHS, HEAD_COUNT = [3, 9, 1], 2


def build_tensors():
    batch = Batch({"ids": np.zeros(sum(LENGTHS), np.int64)}, np.array(LENGTHS), {})
    return {name: torch.from_numpy(array) for name, array in build_onnx_inputs(batch).items()}


@pytest.mark.parametrize("window_size", [None, 2])
@pytest.mark.parametrize("query_indices", [None, [0, 3, 10, 12]])
def test_outputs_equal_padded_attention(window_size, query_indices):
    tensors = build_tensors()
    query, key, value = torch.randn(3, sum(LENGTHS), HEAD_COUNT, 4, generator=torch.Generator().manual_seed(0))
    reference = PaddedAttention(tensors["bounds"], max(LENGTHS), tensors["owners"], tensors["positions"])
    rows = query_indices or slice(None)
    attention = ExportAttention(tensors, HEAD_COUNT, query_indices and torch.tensor(query_indices))
    expected = reference(query, key, value, window_size, 0.0)[rows]
    torch.testing.assert_close(attention(query[rows], key, value, window_size, 0.0), expected)


def test_sequence_means_exclude_padding():
    x = torch.randn(sum(LENGTHS), 4, generator=torch.Generator().manual_seed(0))
    expected = torch.stack([rows.mean(0) for rows in x.split(LENGTHS)])
    torch.testing.assert_close(ExportAttention(build_tensors(), HEAD_COUNT).compute_sequence_means(x), expected)
