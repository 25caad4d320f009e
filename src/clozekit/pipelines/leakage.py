"""Removes the training rows that a model could not distinguish from a dev or test row."""

import logging
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial

from clozekit.errors import ClozekitError
from clozekit.schemas.records import Record
from clozekit.tokens.tokenizer import Tokenizer

log = logging.getLogger(__name__)


def drop_leaked_rows(
    splits: Mapping[str, list[Record]], get_keys: Callable[[list[Record]], Iterable[Hashable]], qualifier: str = ""
) -> list[Record]:
    """Return the training records whose key is not the key of a dev or test record."""
    train = splits["train"]
    holdout_keys = {key for name, records in splits.items() if name != "train" for key in get_keys(records)}
    is_leaked = [key in holdout_keys for key in get_keys(train)]
    if not any(is_leaked):
        return train
    location = train[is_leaked.index(True)].location
    if all(is_leaked):
        raise ClozekitError(
            f"{location} and every other training row are also in dev or test{qualifier}, so nothing is left to train "
            "on. Pass different rows as --dev and --test, or omit them to hold out a part of --train."
        )
    log.info(
        f"{sum(is_leaked):,} of {len(train):,} training rows are also in dev or test{qualifier}, and are dropped to "
        f"prevent data leakage. The first is {location}."
    )
    return [record for record, is_dropped in zip(train, is_leaked, strict=True) if not is_dropped]


def drop_tokenized_duplicates(splits: Mapping[str, list[Record]], tokenizer: Tokenizer) -> list[Record]:
    """Return the training records whose token ids differ from those of every dev and test record."""
    return drop_leaked_rows(splits, partial(compute_token_keys, tokenizer), " after tokenization")


def get_text_keys(records: list[Record]) -> Iterable[Hashable]:
    return (record.inputs for record in records)


def compute_folded_keys(records: Sequence[Record]) -> Iterable[Hashable]:
    """Return each record's inputs without case and repeated whitespace, which the baselines' features ignore."""
    return _compute_keys(records, _fold_texts)


def compute_token_keys(tokenizer: Tokenizer, records: list[Record]) -> Iterable[Hashable]:
    """Return each record's token ids, which are equal if records differ only in what the tokenizer removes."""
    return _compute_keys(records, lambda texts: _tokenize_texts(tokenizer, texts))


def compute_duplicate_keys(tokenizer: Tokenizer, records: Sequence[Record]) -> Iterable[Hashable]:
    """Return keys that ignore case, repeated whitespace, and whatever the tokenizer removes."""
    return _compute_keys(records, lambda texts: _tokenize_texts(tokenizer, _fold_texts(texts)))


def _fold_texts(texts: list[str]) -> list[str]:
    return [" ".join(text.lower().split()) for text in texts]


def _tokenize_texts(tokenizer: Tokenizer, texts: list[str]) -> Iterable[Hashable]:
    pairs = zip(texts, tokenizer.encode_to_ids(list(map(str.strip, texts))), strict=True)
    # An unknown token can stand for any text, so it does not show that two texts are equal.
    return (text if tokenizer.unknown_id in ids else tuple(ids) for text, ids in pairs)


def _compute_keys(
    records: Sequence[Record], normalize_texts: Callable[[list[str]], Iterable[Hashable]]
) -> Iterable[Hashable]:
    record_texts = [
        (
            *(record.text, record.text2 or "", record.question or "", *sorted(record.choices or ())),
            *(text for start, end, _ in record.arguments or () for text in (record.text[:start], record.text[:end])),
        )
        for record in records
    ]
    unique_texts = list(dict.fromkeys(text for texts in record_texts for text in texts))
    keys = dict(zip(unique_texts, normalize_texts(unique_texts), strict=True))
    return (
        (*map(keys.__getitem__, texts), *(span.label for span in record.arguments or ()))
        for record, texts in zip(records, record_texts, strict=True)
    )
