"""Generates input records from a tokenizer's vocabulary, so that they cover the model's languages and domain."""

import random
from collections.abc import Sequence
from functools import cache

from clozekit.schemas.records import Record, Span
from clozekit.tokens.tokenizer import Tokenizer

_MIN_TOKENS, _MAX_TOKENS = 4, 16  # per text
_POOL_SIZE = 20_000


def generate_records(examples: Sequence[Record], tokenizer: Tokenizer, count: int, seed: int) -> list[Record]:
    """Return `count` records with the input fields of `examples`, or none if the vocabulary has no words."""

    def compute_encoding_cost(record: Record) -> tuple[int, int]:
        (ids,) = tokenizer.encode_to_ids([record.text])
        return ids.count(tokenizer.unknown_id), len(ids)

    template = min(examples, key=compute_encoding_cost)  # the example in the model's language, if there is one
    rng, special_ids = random.Random(seed), set(tokenizer.special_token_ids)
    decode_token = cache(tokenizer.decode_token)
    # Vocabularies list frequent tokens first, so log-uniform ids approximate the Zipf distribution of real text.
    token_ids = (int(tokenizer.vocab_size ** rng.random()) for _ in range(_POOL_SIZE))
    tokens = (decode_token(token_id) for token_id in token_ids if token_id not in special_ids)
    pool = [token for token in tokens if token.strip().isalnum()]
    return [_generate_record(template, pool, rng) for _ in range(count if pool else 0)]


def _generate_record(template: Record, pool: list[str], rng: random.Random) -> Record:
    tokens = rng.choices(pool, k=rng.randint(_MIN_TOKENS, _MAX_TOKENS))
    text = "".join(tokens).strip()
    if template.question and rng.random() < 0.5:  # in random text alone, all answer spans are nearly tied
        return template._replace(text=f"{text} {template.text}")
    # A prefix of random length is shared, so that the similarity of the two texts varies.
    second_text = "".join([*tokens[: rng.randrange(len(tokens))], *rng.choices(pool, k=2)]).strip()
    arguments = Span(0, len(tokens[0].strip())), Span(len(text) - len(tokens[-1].strip()), len(text))
    return template._replace(
        text=text,
        text2=template.text2 and second_text,
        question=template.question and second_text,
        choices=template.choices and tuple("".join(rng.choices(pool, k=2)).strip() for _ in template.choices),
        arguments=template.arguments and arguments,
    )
