"""Gives a transformers model the interface of `Network`, for architectures that `Encoder` does not implement."""

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from clozekit.arrays import IntArray
from clozekit.modeling.config import EncoderConfig, HeadConfig
from clozekit.modeling.heads import build_head, gather_head_states
from clozekit.modeling.inputs import NetworkInputs
from clozekit.modeling.losses import compute_loss_sum
from clozekit.modeling.network import Network

_PROBE_LENGTHS, _PROBE_PADDING = (8, 11), 5  # pooling treats even and odd lengths differently
_PROBE_TOLERANCE = 1e-4


class TransformersAdapter(nn.Module):
    """`model` includes its task head. `heads` has the custom heads, which take its last hidden states."""

    def __init__(
        self, config: EncoderConfig, head_configs: Mapping[str, HeadConfig], model: Any, requires_fp32: bool
    ) -> None:
        super().__init__()
        self.config, self.head_configs, self._requires_fp32 = config, dict(head_configs), requires_fp32
        self.model, self.heads = model, nn.ModuleDict()
        for name, head_config in head_configs.items():
            if head_config.is_custom or head_config.embedding:
                self.heads[name] = build_head(config, head_config)
        # The attention mask does not affect layers that mix adjacent positions, as in ConvBERT, MobileBERT and FNet.
        self.is_padding_sensitive = any(map(self._probe_padding_sensitivity, _PROBE_LENGTHS))

    def compute_logits(self, inputs: NetworkInputs) -> dict[str, Tensor]:
        sequence_indices, position_ids = inputs.tensors["owners"], inputs.tensors["positions"]
        outputs, logits = self._run_padded_batch(inputs), {}
        if self.heads:
            head_configs = {name: self.head_configs[name] for name in self.heads}
            states = gather_head_states(outputs["hidden_states"][sequence_indices, position_ids], inputs, head_configs)
            logits = {name: self.heads[name](x, None, inputs.get_head_tensors(name)) for name, x in states.items()}
        for name in inputs.shape.head_row_counts.keys() - self.heads.keys():
            # The indices of the built-in head of `model` come first in `rows`.
            token_indices = inputs.tensors["rows"][: inputs.shape.head_row_counts[name]]
            padded, rows = outputs["logits"], sequence_indices[token_indices]
            logits[name] = padded[rows] if padded.ndim == 2 else padded[rows, position_ids[token_indices]]
        return {name: logits[name] for name in inputs.shape.head_row_counts}

    def forward(self, inputs: NetworkInputs) -> dict[str, Tensor]:
        return {
            name: compute_loss_sum(self.head_configs[name].loss, logits, inputs.get_head_tensors(name))
            for name, logits in self.compute_logits(inputs).items()
        }

    def _run_padded_batch(self, inputs: NetworkInputs) -> dict[str, Tensor]:
        tensors = inputs.tensors

        def pad_sequences(values: Tensor, padding_value: int = 0) -> Tensor:
            padded = values.new_full((tensors["bounds"].shape[0] - 1, inputs.shape.max_length), padding_value)
            return padded.index_put_((tensors["owners"], tensors["positions"]), values)

        input_ids = pad_sequences(tensors["ids"], self.config.pad_token_id or 0)
        arguments = input_ids, pad_sequences(torch.ones_like(tensors["owners"])), pad_sequences(tensors["segments"])
        # A graph cannot contain the data-dependent loop, so the ONNX backend splits its batches by length instead.
        if self.is_padding_sensitive and not torch.compiler.is_exporting():
            return self._run_by_length(arguments, tensors["bounds"].diff())
        return self._call_model(*arguments)

    def _run_by_length(self, arguments: tuple[Tensor, ...], lengths: Tensor) -> dict[str, Tensor]:
        """Run the sequences of each length together, without padding, and pad their outputs."""
        outputs: dict[str, Tensor] = {}
        for length in sorted(set(lengths.tolist()), reverse=True):
            rows = (lengths == length).nonzero()[:, 0]
            for name, values in self._call_model(*(tensor[rows, :length] for tensor in arguments)).items():
                if name not in outputs:
                    outputs[name] = values.new_zeros(len(lengths), *values.shape[1:])
                outputs[name][rows, : values.shape[1]] = values
        return outputs

    def _call_model(self, input_ids: Tensor, attention_mask: Tensor, token_type_ids: Tensor) -> dict[str, Tensor]:
        """Return the `logits` of the model's head, if any, and the last `hidden_states` if `heads` need them."""
        min_length = getattr(self.model.config, "downsampling_rate", None)  # CANINE pools that many characters
        if min_length and input_ids.shape[1] < min_length:
            padding = (0, min_length - input_ids.shape[1])
            input_ids, attention_mask, token_type_ids = (
                functional.pad(tensor, padding) for tensor in (input_ids, attention_mask, token_type_ids)
            )
        arguments = {"attention_mask": attention_mask}
        if self.config.type_vocab_size > 1:
            arguments["token_type_ids"] = token_type_ids
        if type(self.model).__name__.endswith("ForMultipleChoice"):  # each sequence is a row with one choice
            input_ids, arguments = input_ids[:, None], {name: values[:, None] for name, values in arguments.items()}
        has_task_head = self.model.base_model is not self.model
        with torch.autocast(input_ids.device.type, enabled=False) if self._requires_fp32 else nullcontext():
            outputs = self.model(input_ids, **arguments, output_hidden_states=has_task_head and bool(self.heads))
        if not has_task_head:
            return {"hidden_states": outputs.last_hidden_state}
        is_span_head = "logits" not in outputs
        logits = torch.stack([outputs.start_logits, outputs.end_logits], -1) if is_span_head else outputs["logits"]
        return {"logits": logits} | ({"hidden_states": outputs.hidden_states[-1]} if self.heads else {})

    def _run_probe(self, length: int, padding: int = 0) -> dict[str, Tensor]:
        """Run the model on `length` arbitrary tokens, followed by `padding` masked ones."""
        mask = (torch.arange(length + padding) < length).long()[None]
        input_ids = torch.arange(5, 5 + mask.shape[1]).clamp(max=self.config.vocab_size - 1)
        if isinstance(separator_id := getattr(self.model.config, "sep_token_id", None), int):
            input_ids[[2, 3, length - 1]] = separator_id  # Longformer's question answering requires a pair
        input_ids = input_ids.where(mask.bool(), self.config.pad_token_id or 0)
        return self._call_model(input_ids, mask, torch.zeros_like(mask))

    @torch.no_grad()
    def _probe_padding_sensitivity(self, length: int) -> bool:
        """Return whether masked padding changes the outputs."""
        length = min(length, self.config.max_length - _PROBE_PADDING)
        expected, padded = self._run_probe(length), self._run_probe(length, _PROBE_PADDING)
        return any(
            (padded[name][:, : values.shape[1]] - values).abs().max() > _PROBE_TOLERANCE * values.abs().max()
            for name, values in expected.items()
        )

    def freeze_unused_embeddings(self) -> None:
        """Exclude from the optimizer any embeddings that text does not use, such as LUKE's 500,000 entities."""
        word_weights = set(self.get_word_embeddings().parameters())
        weights = [module.weight for module in self.model.modules() if isinstance(module, nn.Embedding)]
        weights = [weight for weight in weights if weight.requires_grad and weight not in word_weights]
        if weights:
            total = torch.stack([values.sum() for values in self._run_probe(_PROBE_LENGTHS[0]).values()]).sum()
            for weight, gradient in zip(weights, torch.autograd.grad(total, weights, allow_unused=True), strict=True):
                weight.requires_grad_(gradient is not None)

    def get_word_embeddings(self) -> nn.Module:
        try:
            return cast(nn.Module, self.model.get_input_embeddings())
        except NotImplementedError:  # CANINE hashes its characters
            return nn.Identity()

    def get_encoder(self) -> nn.Module:
        return cast(nn.Module, self.model.base_model)

    def get_head_modules(self) -> dict[str, nn.Module]:
        """Return the modules of the model's own head, by name."""
        encoder_modules = set(self.get_encoder().modules())
        return {name: module for name, module in self.model.named_modules() if module not in encoder_modules}

    @property
    def output_layer_name(self) -> str:
        """The name of the last linear layer in the model's head."""
        return [name for name, module in self.get_head_modules().items() if isinstance(module, nn.Linear)][-1]

    def get_output_projection(self, head_name: str) -> dict[str, nn.Parameter]:
        module = self.heads[head_name] if head_name in self.heads else self.model.get_submodule(self.output_layer_name)
        return dict(module.named_parameters(recurse=False))

    def get_output_parameters(self) -> list[nn.Parameter]:
        projections = map(self.get_output_projection, self.head_configs)
        new_heads = (head for name, head in self.heads.items() if self.head_configs[name].is_custom)
        layers = [*(head.parameters() for head in new_heads), *(projection.values() for projection in projections)]
        return [parameter for layer in layers for parameter in layer]

    def set_trainable_token_ids(self, token_ids: IntArray) -> None:
        """Do nothing. Training all word embeddings is slower, but gives the same result."""


AnyNetwork = Network | TransformersAdapter
