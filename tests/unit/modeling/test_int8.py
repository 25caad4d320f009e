import torch

from clozekit.modeling.int8 import Int8Linear


def test_weights_of_adjacent_channels_fit_a_16_bit_sum_with_an_odd_channel_count():
    linear = torch.nn.Linear(3, 3)
    linear.weight.data = torch.tensor([[1.0, 1.0, 0.0], [1.0, -1.0, 0.0], [0.0, -1.0, -1.0]])
    assert Int8Linear(linear).weight.T.tolist() == [[64, 64, 0], [127, -127, 0], [0, -127, -127]]
