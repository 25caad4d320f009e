"""The pretraining tasks: masked token prediction and next sentence prediction."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from clozekit.batching.batch import Batch, HeadInput
from clozekit.batching.pretraining_dataset import MLM_HEAD, NSP_HEAD
from clozekit.data.parsers.scores import TEXT_SCHEMA
from clozekit.errors import ClozekitError
from clozekit.schemas import predictions as schemas
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Logits, Prediction, Task
from clozekit.tasks.common.examples import EXAMPLE_SENTENCES
from clozekit.tasks.common.probabilities import softmax
from clozekit.tokens.special_tokens import DEFAULT_SPECIAL_TOKENS

_DEFAULT_TOP_K = 5


class FillMaskTask(Task):
    description = "A pretrained encoder, which predicts masked tokens"
    pipeline_tag = "fill-mask"
    record_schema = TEXT_SCHEMA
    head = MLM_HEAD
    is_pretraining = True
    render_expression = "showMaskCandidates(row.text, prediction.candidates)"

    @property
    def heads(self) -> list[str]:
        return [MLM_HEAD, NSP_HEAD] if self.spec.next_sentence else [MLM_HEAD]

    @cached_property
    def _mask_pattern(self) -> re.Pattern[str]:
        mask_token = self.tokenizer.subword_model.id_to_piece(self.tokenizer.get_special_token_id("mask"))
        return re.compile("|".join(map(re.escape, {mask_token, *DEFAULT_SPECIAL_TOKENS["mask"]})))

    def _encode_chunk(self, records: Sequence[Record], with_targets: bool) -> Iterator[EncodedRecord]:
        for record in records:
            yield EncodedRecord(
                record, [self._encode_text(record) if record.text2 is None else self._encode_pair(record)]
            )

    def _encode_pair(self, record: Record) -> Batch:
        if not self.spec.next_sentence:
            raise ClozekitError(
                f"{record.location} is a pair, and this model has no next-sentence head. Pass one text with [MASK], or "
                "pretrain with --next-sentence."
            )
        first, second = self.tokenize_texts([record.text, str(record.text2)])
        # Truncation keeps the tokens around the boundary between the two texts.
        capacity = self.window_builder.get_token_capacity(is_pair=True)
        first = first[-max(capacity - len(second), capacity // 2) :]
        head_inputs = {NSP_HEAD: HeadInput(np.zeros(1, np.int64))}
        example = self.window_builder.build_example([first, second[: capacity - len(first)]], head_inputs)
        example.tokens["halves"] = (
            np.arange(len(example)) > self.window_builder.get_text_offset() + len(first)
        ).astype(np.int64)
        return example

    def _encode_text(self, record: Record) -> Batch:
        *prefixes, suffix = self._mask_pattern.split(record.text)
        if not prefixes:
            raise ClozekitError(
                f"{record.location} has no mask, and this model predicts masked tokens. Insert [MASK] or, to predict "
                "labels, fine-tune the model first."
            )
        # A mask replaces a token together with its leading space.
        first_fragment, *later_fragments = [*(text.rstrip() for text in prefixes), suffix]
        *prefix_ids, suffix_ids = [
            *self.tokenize_texts([first_fragment]),
            *self.tokenize_texts(later_fragments, self.tokenizer.continuation_tokenizer),
        ]
        ids: list[int] = []
        positions = []
        for fragment_ids in prefix_ids:
            ids += [*fragment_ids, self.tokenizer.get_special_token_id("mask")]
            positions.append(self.window_builder.get_text_offset() + len(ids) - 1)
        example = self.window_builder.build_example([[*ids, *suffix_ids]], {MLM_HEAD: HeadInput(np.array(positions))})
        if len(example) > self.window_builder.max_length:
            raise ClozekitError(
                f"{record.location} has {len(example):,} tokens, and the model's maximum length is "
                f"{self.window_builder.max_length:,}. Shorten the text."
            )
        return example

    def decode_prediction(self, encoded: EncodedRecord, logits: Logits) -> Prediction:
        if encoded.record.text2 is not None:
            probability = float(softmax(logits[NSP_HEAD][0])[0])
            return {"is_next": probability >= 0.5, "score": probability}
        text, tokenizer, candidates = encoded.record.text, self.tokenizer, []
        count = min(self.top_k or _DEFAULT_TOP_K, tokenizer.vocab_size - len(tokenizer.special_token_ids))
        for index, (mask, mask_logits) in enumerate(
            zip(self._mask_pattern.finditer(text), logits[MLM_HEAD], strict=True)
        ):
            scores = softmax(mask_logits)[: tokenizer.vocab_size]
            scores[tokenizer.special_token_ids] = -1
            top_ids = np.argpartition(-scores, count - 1)[:count]
            for token_id in top_ids[np.argsort(-scores[top_ids], kind="stable")].tolist():
                token, filled_text = self._insert_token(text[: mask.start()], token_id, text[mask.end() :])
                candidates.append(
                    {"mask": index, "token": token, "score": float(scores[token_id]), "text": filled_text}
                )
        return {"candidates": candidates}

    def _insert_token(self, prefix: str, token_id: int, suffix: str) -> tuple[str, str]:
        """Return the token's text and the completed sentence. A word-internal token attaches to the previous word."""
        surface = self.tokenizer.decode_token(token_id)
        token = surface.strip() or surface
        return token, (prefix if surface[:1].isspace() else prefix.rstrip()) + token + suffix

    def get_input_schema(self, columns: Collection[str]) -> type[schemas.InputSchema]:
        return schemas.TextOrPairInput if self.spec.next_sentence else schemas.TextInput

    @property
    def output_schema(self) -> type[schemas.OutputSchema]:
        return schemas.MaskOrNextSentenceOutput if self.spec.next_sentence else schemas.MaskOutput

    @property
    def output_fields(self) -> list[str]:
        return list(self.output_schema.model_fields)

    def build_example_rows(self, columns: Collection[str]) -> list[dict[str, Any]]:
        return [{"text": example.text.replace(example.second_entity, "[MASK]")} for example in EXAMPLE_SENTENCES]

    def format_tokenizer_inputs(self, row: Mapping[str, Any]) -> list[str]:
        return [row["text"].replace("[MASK]", self.tokenizer.special_tokens.get("mask", "[MASK]"))]

    @property
    def probe_record(self) -> Record:
        return Record("a [MASK] 1.")

    def build_tracing_batch(self) -> Batch:
        batch = super().build_tracing_batch()
        if self.spec.next_sentence:
            batch.head_inputs[NSP_HEAD] = HeadInput(batch.lengths.cumsum() - batch.lengths)
            batch.tokens["halves"] = batch.tokens["segments"]
        return batch

    def prepare_export_records(self, records: list[Record], seed: int) -> list[Record]:
        """Truncate each text that has no mask to half a window, and mask one random token of it."""
        rng, masked_records = np.random.default_rng(seed), []
        for record, tokens in zip(records, self.tokenizer.locate([record.text for record in records]), strict=True):
            if record.text2 is not None or self._mask_pattern.search(record.text):
                masked_records.append(record)
            elif token_count := min(len(tokens.ids), self.window_builder.get_token_capacity() // 2):
                text, index = record.text[: tokens.ends[token_count - 1]], rng.integers(token_count)
                masked_text = f"{text[: tokens.starts[index]]}[MASK]{text[tokens.ends[index] :]}"
                masked_records.append(record._replace(text=masked_text))
        return masked_records

    def _is_same_prediction(self, expected: Prediction, actual: Prediction) -> bool:
        if "is_next" in expected:
            return bool(expected["is_next"] == actual["is_next"])
        # The top tokens often have nearly equal scores, so any of the original's candidates counts as a match.
        top_tokens = {candidate["mask"]: candidate["token"] for candidate in reversed(actual["candidates"])}
        return top_tokens.items() <= {(candidate["mask"], candidate["token"]) for candidate in expected["candidates"]}
