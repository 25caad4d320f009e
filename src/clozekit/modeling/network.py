"""The padding-free encoder with its heads."""

from collections.abc import Collection, Mapping
from itertools import chain
from typing import cast

import torch
from torch import Tensor, nn

from clozekit.arrays import IntArray
from clozekit.modeling.config import STATES_HEAD, EncoderConfig, HeadConfig
from clozekit.modeling.encoder import Encoder
from clozekit.modeling.heads import Head, ProjectionHead, build_head, gather_head_states
from clozekit.modeling.inputs import NetworkInputs
from clozekit.modeling.mean_layer import MeanLayer


class Network(nn.Module):
    is_padding_sensitive = False

    def __init__(self, config: EncoderConfig, head_configs: Mapping[str, HeadConfig]) -> None:
        super().__init__()
        self.config, self.head_configs = config, dict(head_configs)
        self.encoder = Encoder(config)
        self.heads = nn.ModuleDict({name: build_head(config, head_configs[name]) for name in head_configs})

    @property
    def _heads(self) -> Mapping[str, Head]:
        return cast(Mapping[str, Head], self.heads)

    def compute_logits(self, inputs: NetworkInputs) -> dict[str, Tensor]:
        weight, states = self.encoder.embeddings.words.weight, self._compute_head_states(inputs)
        return {name: self._heads[name](x, weight, inputs.get_head_tensors(name)) for name, x in states.items()}

    def forward(self, inputs: NetworkInputs) -> dict[str, Tensor]:
        """Return each head's loss, summed over its targets."""
        weight, states = self.encoder.embeddings.words.weight, self._compute_head_states(inputs)
        return {
            name: self._heads[name].compute_loss(x, weight, inputs.get_head_tensors(name)) for name, x in states.items()
        }

    def _compute_head_states(self, inputs: NetworkInputs) -> dict[str, Tensor]:
        head_configs = {name: self.head_configs[name] for name in inputs.shape.head_row_counts}
        if STATES_HEAD in head_configs and isinstance(mean_layer := self.encoder.layers[-1], MeanLayer):
            token_states = self.encoder(inputs, None, skips_mean_layer=True)
            head_states = gather_head_states(mean_layer(token_states, inputs, None), inputs, head_configs)
            return head_states | gather_head_states(token_states, inputs, {STATES_HEAD: head_configs[STATES_HEAD]})
        uses_pooling = any(config.pools_tokens for config in head_configs.values())
        if uses_pooling or not inputs.shape.should_trim_last_layer:
            return gather_head_states(self.encoder(inputs, None), inputs, head_configs)
        return inputs.split_by_head(self.encoder(inputs, inputs.tensors["rows"]))

    def get_word_embeddings(self) -> nn.Module:
        return self.encoder.embeddings.words

    def get_encoder(self) -> nn.Module:
        return self.encoder

    def get_output_projection(self, head_name: str) -> dict[str, nn.Parameter]:
        """Return the parameters of a head's last layer, by name."""
        return dict(self._heads[head_name].named_parameters(recurse=False))

    def get_output_parameters(self) -> list[nn.Parameter]:
        """Return the newly initialized parameters: output projections, character heads and entity embeddings."""
        entities = self.encoder.embeddings.entities
        parameters = (head.parameters(recurse=head.config.uses_character_features) for head in self._heads.values())
        return [*chain.from_iterable(parameters), *([] if entities is None else [entities.weight])]

    def set_negative_count(self, head_name: str, negative_count: int | None) -> None:
        cast(ProjectionHead, self.heads[head_name]).negative_count = negative_count

    def set_trainable_token_ids(self, token_ids: IntArray) -> None:
        self.encoder.embeddings.words.set_trainable_ids(token_ids)

    @torch.no_grad()
    def initialize_weights(self, parameter_names: Collection[str], seed: int) -> None:
        """Sample the named matrices as transformers does. The constructors initialize layer norms and biases."""
        generator = torch.Generator().manual_seed(seed)
        for name, parameter in self.named_parameters():
            if name not in parameter_names or parameter.ndim < 2:
                continue
            std = 0.0 if name.endswith("entities.weight") else self.config.init_std
            # Pre-norm does not normalize the residual stream, so the output projections are scaled down by depth.
            if self.config.pre_norm and name.endswith(("_out.weight", "dense.weight")):
                std /= (2 * self.config.num_layers) ** 0.5
            parameter.normal_(0, std, generator=generator)
