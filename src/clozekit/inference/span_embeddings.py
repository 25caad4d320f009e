"""Embeds character spans as the mean hidden state of their tokens, with the frozen encoder of any model."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from clozekit.arrays import FloatArray
from clozekit.inference.loading import load_stored_linker
from clozekit.inference.model_directory import ModelDirectory
from clozekit.inference.predictor import IndexedLogits, iter_record_logits
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.config import EmbeddingConfig
from clozekit.modeling.device import DeviceContext
from clozekit.modeling.serialization.weights import load_network
from clozekit.schemas.option_groups import DeviceOptions
from clozekit.schemas.records import Record, Span
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tasks.hidden_states import build_hidden_state_task


class SpanEncoder:
    def __init__(self, model: ModelDirectory, max_length: int | None, device_options: DeviceOptions) -> None:
        self._task = build_hidden_state_task(model.tokenizer, max_length, load_stored_linker(model, device_options))
        # The mode "cls" selects the hidden states at the head's positions.
        config = replace(model.config.with_pooled_head(False), embedding_config=EmbeddingConfig(("cls",)))
        network = load_network(model.path, config, EMBEDDING_HEAD)
        self._backend = TorchBackend(network, DeviceContext.from_options(device_options)).freeze_network()

    def embed_spans(
        self,
        texts: Sequence[str],
        text_spans: Sequence[Sequence[Span]],
        track_progress: Callable[[IndexedLogits], IndexedLogits],
    ) -> FloatArray:
        """Return one unit-norm row for each span of each text. The row of a span without tokens is zero."""
        from sklearn.preprocessing import normalize

        encoded_records = self._task.encode_records([Record(text) for text in texts])
        offsets = np.cumsum([0, *map(len, text_spans)])
        embeddings = np.empty((offsets[-1], self._backend.network.config.hidden_size), np.float32)
        for index, outputs in track_progress(iter_record_logits(self._backend, encoded_records)):
            tokens = encoded_records[index].decoding_context.tokens
            for row, (start, end, _) in enumerate(text_spans[index], offsets[index]):
                embeddings[row] = outputs[EMBEDDING_HEAD][(tokens.ends > start) & (tokens.starts < end)].sum(axis=0)
        return np.asarray(normalize(embeddings, copy=False))
