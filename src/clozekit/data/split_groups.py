"""Groups of rows that a split must keep together, derived from the connected components of shared texts."""

import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from itertools import chain, count
from typing import NamedTuple

from clozekit.schemas.records import Record

RowTexts = tuple[str, ...]
RowGroup = list[int]  # row indices


class SplitGroups(NamedTuple):
    groups: list[RowGroup]  # in the order in which they are considered for the holdout set
    row_texts: list[RowTexts]
    rows_by_text: dict[str, list[int]]  # covers only oversized components

    def find_overlapping_rows(self, group: RowGroup) -> set[int]:
        """Return the rows of `group`, and all rows that share a text with them."""
        texts = {text for index in group for text in self.row_texts[index]}
        return set(group).union(*(self.rows_by_text.get(text, ()) for text in texts))

    def is_in_oversized_component(self, group: RowGroup) -> bool:
        return any(text in self.rows_by_text for text in self.row_texts[group[0]])


def build_split_groups(records: list[Record], seed: int) -> SplitGroups:
    """Merge the record groups of each connected component into one group.

    A component that is too large to hold out is not merged: its groups are listed separately, in traversal order.
    """
    # A question such as "Which is true?" is the same text only with the same choices.
    pairs = [("\0".join([row.text.strip(), *sorted(row.choices or ())]), (row.text2 or "").strip()) for row in records]
    groups_by_key: dict[Hashable, RowGroup] = defaultdict(list)
    for index, (record, pair) in enumerate(zip(records, pairs, strict=True)):
        groups_by_key[(record.group or "").strip() or pair].append(index)
    groups = list(groups_by_key.values())
    has_pairs = any(text2 for _, text2 in pairs)
    max_size = max([max(len(records) // 20, 5) if has_pairs else len(records) // 2, *map(len, groups)])

    def is_oversized(component: list[RowGroup]) -> bool:
        return sum(map(len, component)) > max_size

    row_texts: list[RowTexts] = [tuple(filter(None, pair)) or ("",) for pair in pairs]
    row_texts = [
        (*texts, str(row.question)) if row.is_search_pair else texts
        for texts, row in zip(row_texts, records, strict=True)
    ]
    components = _find_components(groups, row_texts, seed)
    if has_pairs and any(map(is_oversized, components)):
        row_texts = _remove_topic_texts(row_texts)
        components = _find_components(groups, row_texts, seed)

    merged_groups = sorted(sorted(chain(*component)) for component in components if not is_oversized(component))
    random.Random(seed).shuffle(merged_groups)
    unmerged_groups = [group for component in filter(is_oversized, components) for group in component]
    rows_by_text = defaultdict(list)
    for index in chain.from_iterable(unmerged_groups):
        for text in row_texts[index]:
            rows_by_text[text].append(index)
    return SplitGroups(_interleave_groups(merged_groups, unmerged_groups), row_texts, rows_by_text)


def _interleave_groups(*sequences: list[RowGroup]) -> list[RowGroup]:
    """Merge `sequences` such that any prefix of the result contains the same fraction of each."""
    keyed_groups = [[(index / len(groups), group) for index, group in enumerate(groups)] for groups in sequences]
    return [group for _, group in heapq.merge(*keyed_groups)]


def _remove_topic_texts(row_texts: list[RowTexts]) -> list[RowTexts]:
    """Remove texts that are paired with many others, such as topics or class descriptions; both sets may have them."""
    if 20 * len({texts[-1] for texts in row_texts}) <= len({texts[0] for texts in row_texts}):
        return [texts[:1] for texts in row_texts]
    frequencies = Counter(chain.from_iterable(row_texts))
    max_frequency = min(max(len(row_texts) // 20, 20), len(row_texts) // 2)
    min_frequencies = (min(map(frequencies.__getitem__, texts)) for texts in row_texts)
    return [
        tuple(text for text in texts if frequencies[text] <= max_frequency or frequencies[text] < 5 * min_frequency)
        for texts, min_frequency in zip(row_texts, min_frequencies, strict=True)
    ]


def _find_components(groups: list[RowGroup], row_texts: Sequence[RowTexts], seed: int) -> list[list[RowGroup]]:
    """Return the connected components of the graph in which groups that share a text are adjacent.

    Each component is ordered so that any prefix shares few texts with the remainder. The traversal always visits the
    text with the largest fraction of its groups reached, and emits a group once all of its texts are visited.
    """
    groups = random.Random(seed).sample(groups, len(groups))
    group_texts = [list(dict.fromkeys(text for index in group for text in row_texts[index])) for group in groups]
    groups_by_text = defaultdict(list)  # a text is removed when it is visited
    for group_index, texts in enumerate(group_texts):
        for text in texts:
            groups_by_text[text].append(group_index)
    unvisited_counts, reached_counts, tie_breaker = list(map(len, group_texts)), Counter[str](), count()
    components = []
    for start_text, *_ in group_texts:
        component, frontier = [], [(0.0, 0, start_text)]
        while frontier:
            for group_index in groups_by_text.pop(heapq.heappop(frontier)[2], ()):
                if unvisited_counts[group_index] == len(group_texts[group_index]):
                    for text in filter(groups_by_text.__contains__, group_texts[group_index]):
                        reached_counts[text] += 1
                        priority = -reached_counts[text] / len(groups_by_text[text])
                        heapq.heappush(frontier, (priority, next(tie_breaker), text))
                unvisited_counts[group_index] -= 1
                if not unvisited_counts[group_index]:
                    component.append(groups[group_index])
        if component:
            components.append(component)
    return components
