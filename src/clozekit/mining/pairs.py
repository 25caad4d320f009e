"""Mines hard pairs from records."""

import logging
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from clozekit.errors import ClozekitError
from clozekit.mining.nearest_neighbors import compute_cosine_similarities, find_nearest_neighbors
from clozekit.mining.overlap import NgramIndex, normalize_for_matching
from clozekit.mining.ranking import rank_by_hardness, select_round_robin
from clozekit.schemas.records import Record

log = logging.getLogger(__name__)

EmbeddingFunction = Callable[[Sequence[str]], np.ndarray]  # maps texts to unit vectors
PairRow = dict[str, Any]

DEFAULT_TOP_K = 3


class MinedPairs(NamedTuple):
    rows: list[PairRow]  # hardest first
    text_count: int


def filter_minable_records(records: Sequence[Record]) -> list[Record]:
    """Remove blank rows, duplicates and single texts with conflicting labels, and log the count of each."""
    nonblank = [record for record in records if record.text.strip() and (record.text2 is None or record.text2.strip())]
    if len(nonblank) < len(records):
        log.warning("Skipped %s rows with an empty text.", f"{len(records) - len(nonblank):,}")

    records_by_key: dict[object, list[Record]] = defaultdict(list)
    for record in nonblank:
        key = normalize_for_matching(record.text) if record.text2 is None else (record.text, record.text2, record.label)
        records_by_key[key].append(record)
    if len(records_by_key) < len(nonblank):
        log.info("Skipped %s duplicate rows.", f"{len(nonblank) - len(records_by_key):,}")

    valid_records, conflicts = [], []
    for duplicates in records_by_key.values():
        labelled = [record for record in duplicates if record.label is not None]
        if len({record.label for record in labelled}) > 1:
            conflicts.append(duplicates[0].location)
        else:
            valid_records.append((labelled or duplicates)[0])
    if conflicts:
        log.warning("Skipped %s texts that have more than one class, first at %s.", f"{len(conflicts):,}", conflicts[0])
    if not valid_records or (len(valid_records) == 1 and valid_records[0].text2 is None):
        raise ClozekitError("Mining requires at least two distinct texts. Add rows, or check --text and --limit.")
    return valid_records


def mine_hard_pairs(
    records: Sequence[Record], embed: EmbeddingFunction, top_k: int | None = None, max_count: int | None = None
) -> MinedPairs:
    """Build pairs from single texts, or rank existing pairs. `records` is the output of `filter_minable_records`."""
    texts = list(dict.fromkeys(text for record in records for text in (record.text, record.text2) if text is not None))
    vectors = embed(texts)
    if not np.isfinite(vectors).all():
        raise ClozekitError("The model's embeddings contain NaN or infinity. Try --precision fp32, or another model.")
    if records[0].text2 is None:
        rows = _search_pairs(records, vectors, top_k or DEFAULT_TOP_K)
    else:
        rows = _rank_existing_pairs(records, texts, vectors, top_k)
    return MinedPairs(list(islice(rows, max_count)), len(texts))


def _search_pairs(records: Sequence[Record], vectors: np.ndarray, top_k: int) -> Iterator[PairRow]:
    ids_by_class: dict[str | None, int] = {None: 0}
    class_ids = np.array([ids_by_class.setdefault(record.label, len(ids_by_class)) for record in records], np.int32)
    log.info("Searching %s texts by lexical overlap.", f"{len(records):,}")
    ngram_index = NgramIndex([record.text for record in records])
    lexical_pairs = ngram_index.find_nearest_neighbors(class_ids, top_k)
    log.info("Searching by embedding similarity.")
    pairs = np.sort(np.concatenate([lexical_pairs, find_nearest_neighbors(vectors, class_ids, top_k)]), axis=1)
    pair_keys: np.ndarray = pairs[:, 0] * len(records) + pairs[:, 1]
    unique_keys: np.ndarray = np.unique(pair_keys)
    pairs = np.column_stack(divmod(unique_keys, len(records)))

    overlaps, cosines = ngram_index.compute_overlaps(pairs), compute_cosine_similarities(vectors, pairs)
    pair_classes = class_ids[pairs]
    labels = (pair_classes[:, 0] == pair_classes[:, 1]).astype(float)
    labels[~pair_classes.all(axis=1)] = np.nan
    # Positive pairs are ranked as if unlabelled. Those that contradict their label most are unrelated outliers, from
    # which a model would learn that less overlap means more similarity.
    labelled_order = rank_by_hardness(overlaps, cosines, labels)
    unlabelled_order = rank_by_hardness(overlaps, cosines, np.full(len(labels), np.nan))
    negatives = labelled_order[labels[labelled_order] == 0]
    positives, unlabelled = (unlabelled_order[mask[unlabelled_order]] for mask in (labels == 1, np.isnan(labels)))
    if class_ids.any() and not (len(negatives) and len(positives)):
        log.warning("Mining both labels requires at least two classes, one of them with two texts. Check --label.")
    for index in select_round_robin(pairs, [negatives, positives, unlabelled], top_k):  # any --count gets both labels
        first, second = (records[record_index] for record_index in pairs[index])
        label = None if np.isnan(labels[index]) else int(labels[index])
        row = _build_row(first.text, second.text, label, overlaps[index], cosines[index])
        yield row | {"text_class": first.label, "text2_class": second.label}


def _rank_existing_pairs(
    records: Sequence[Record], texts: list[str], vectors: np.ndarray, top_k: int | None
) -> Iterator[PairRow]:
    text_ids: dict[str | None, int] = {text: text_id for text_id, text in enumerate(texts)}
    pairs = np.array([(text_ids[record.text], text_ids[record.text2]) for record in records])
    overlaps, cosines = NgramIndex(texts).compute_overlaps(pairs), compute_cosine_similarities(vectors, pairs)
    order = rank_by_hardness(overlaps, cosines, np.array([_parse_similarity(record.label) for record in records]))
    for index in select_round_robin(pairs, [order], top_k):
        record = records[index]
        yield _build_row(record.text, record.text2, record.label, overlaps[index], cosines[index])


def _parse_similarity(label: str | None) -> float:
    label = (label or "").lower()
    try:
        return float(label == "true" if label in ("true", "false") else label)
    except ValueError:
        return math.nan


def _build_row(text: str, text2: str | None, label: str | int | None, overlap: float, cosine: float) -> PairRow:
    scores = {"overlap": round(float(overlap), 4), "cosine": round(float(cosine), 4)}
    return {"text": text, "text2": text2, "label": label} | scores
