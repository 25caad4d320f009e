"""Nested and overlapping entities. They are partitioned into layers, and each layer has its own sequence of BIO tags.

The first layer has the outermost entities, and is the head that transformers loads. The second has the innermost ones,
so an entity that overlaps no other is in both, and trains both. Further layers have the remaining entities.
"""

from collections.abc import Iterable, Sequence
from typing import Self

from clozekit.batching.spans import END, LAYER_BOUNDARY_HEAD, MAX_ENTITY_LAYERS, START, SpanAlignment
from clozekit.data.spans import get_reading_order
from clozekit.schemas.option_groups import DatasetOptions
from clozekit.schemas.records import Record, Span
from clozekit.tasks.base import EncodedRecord, Logits
from clozekit.tasks.common.issues import DataIssue, IssueKind
from clozekit.tasks.common.probabilities import Probabilities
from clozekit.tasks.tag import AlignedEntity, EntityTaggingTask, ScoredEntity

_DEEP_ENTITIES = IssueKind(
    "deep_entities",
    "have entities that overlap more deeply than the model can predict; all are scored",
    f"Train on data of this depth. The limit is {MAX_ENTITY_LAYERS} layers.",
    0.01,
)


class NestedEntityTask(EntityTaggingTask):
    description = "A model that finds entities, also inside one another"
    character_head = LAYER_BOUNDARY_HEAD
    boundary_layer_count = MAX_ENTITY_LAYERS
    token_spans_description = "Only the outermost entities are predicted, and they start and end at tokens"

    def fit_limits(self, options: DatasetOptions, train: Sequence[Record]) -> Self:
        pairs = zip(train, self.tokenizer.locate([record.text for record in train]), strict=True)
        layer_count = max(
            len(self._partition_entities(self._build_alignment(record, tokens), record.entities or (), []))
            for record, tokens in pairs
        )
        return self.with_spec(entity_layer_count=min(layer_count, MAX_ENTITY_LAYERS))

    @property
    def tag_heads(self) -> list[str]:
        return [self.head, *(f"{self.head}_{index}" for index in range(1, self.spec.entity_layer_count))]

    @property
    def heads(self) -> list[str]:
        return [*self.tag_heads, *super().heads[1:]]

    def _assign_layers(
        self, alignment: SpanAlignment, entities: Sequence[Span]
    ) -> tuple[list[list[AlignedEntity]], list[DataIssue]]:
        issues: list[DataIssue] = []
        layers, layer_count = self._partition_entities(alignment, entities, issues), self.spec.entity_layer_count
        for layer in layers[layer_count:]:
            issues += (DataIssue(_DEEP_ENTITIES, alignment.format_span(span)) for span, _, _ in layer)
        return (layers + [[]] * layer_count)[:layer_count], issues

    def _partition_entities(
        self, alignment: SpanAlignment, entities: Sequence[Span], issues: list[DataIssue]
    ) -> list[list[AlignedEntity]]:
        """Return layers in which no two entities share a unit. A layer after the limit has all that remain."""
        ordered = sorted(entities, key=get_reading_order)
        aligned = [item for entity in ordered for item in self._align_entity(alignment, entity, issues)]
        # Among equal lengths, this order is the reverse of the first layer's.
        shortest_first = sorted(aligned, key=lambda entity: entity[0].start - entity[0].end)[::-1]
        layers = [_select_disjoint(aligned, len(alignment)), _select_disjoint(shortest_first, len(alignment))]
        assigned = {*layers[0], *layers[1]}
        while aligned := [entity for entity in aligned if entity not in assigned]:
            layers.append(_select_disjoint(aligned, len(alignment)) if len(layers) < MAX_ENTITY_LAYERS else aligned)
            assigned = set(layers[-1])
        return layers

    def _decode_entities(self, encoded: EncodedRecord, logits: Logits, min_score: float) -> list[ScoredEntity]:
        """An entity that several layers predict has the highest of their scores."""
        scores: dict[Span, float] = {}
        edges = logits.get(LAYER_BOUNDARY_HEAD)
        for index, head in enumerate(head for head in self.tag_heads if head in logits):
            boundary_logits = None if edges is None else edges[:, 2 * index + START : 2 * index + END + 1]
            for span, score in self._decode_layer(encoded, logits[head], boundary_logits):
                scores[span] = max(score, scores.get(span, 0))
        return [(span, scores[span]) for span in sorted(scores, key=get_reading_order) if scores[span] >= min_score]

    def _compute_end_probability(self, next_probabilities: Probabilities, label: str) -> float:
        """Return the probability that the entity does not continue, so that a prefix of another one scores low."""
        return float(1 - next_probabilities[:1, self.label_ids[f"I-{label}"]].sum())


def _select_disjoint(entities: Iterable[AlignedEntity], unit_count: int) -> list[AlignedEntity]:
    """Return each entity that shares no unit with an earlier selected one."""
    selected, is_used = [], bytearray(unit_count)
    for span, first, last in entities:
        if is_used.find(1, first, last + 1) < 0:
            selected.append((span, first, last))
            is_used[first : last + 1] = b"\1" * (last + 1 - first)
    return selected
