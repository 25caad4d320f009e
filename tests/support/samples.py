"""Small generated texts and models."""

import csv
import json
import random
import shutil
import unicodedata
from itertools import pairwise

import numpy as np
import torch
import transformers
from hypothesis import strategies as st

from clozekit.batching.batch import Batch, HeadInput
from clozekit.tokens.serialization import load_tokenizer

MODEL_TYPES = ["bert", "roberta", "xlm-roberta", "distilbert", "modernbert", "electra"]
AUTO_CLASSES = {
    "words": transformers.AutoModelForMaskedLM,
    "classes": transformers.AutoModelForSequenceClassification,
    "tags": transformers.AutoModelForTokenClassification,
    "choices": transformers.AutoModelForMultipleChoice,
    "answers": transformers.AutoModelForQuestionAnswering,
}
TOPIC_WORDS = {
    "food": ["pan", "piña", "arroz", "ご飯", "パン", "김치", "soup"],
    "sport": ["fútbol", "gol", "tenis", "野球", "ゴール", "축구", "match"],
    "weather": ["lluvia", "otoño", "nieve", "台風", "かぜ", "날씨", "cloud"],
}
COMMON_WORDS = ["el", "año", "de", "hoy", "今日", "東京大学", "한국", "the", "is"]


def generate_sentence(rng, topic):
    return (
        " ".join(rng.choice(COMMON_WORDS) + " " + rng.choice(TOPIC_WORDS[topic]) for _ in range(rng.randint(2, 7)))
        + "."
    )


def generate_corpus_text(document_count=150):
    rng = random.Random(0)
    topics = rng.choices(list(TOPIC_WORDS), k=document_count)
    return (
        "\n\n".join("\n".join(generate_sentence(rng, topic) for _ in range(rng.randint(1, 9))) for topic in topics)
        + "\n"
    )


def generate_classification_rows(count, seed=0):
    rng = random.Random(seed)
    return [
        {"text": generate_sentence(rng, topic), "label": topic} for topic in rng.choices(list(TOPIC_WORDS), k=count)
    ]


def generate_entity_rows(count, seed=0, word_count_range=(3, 9)):
    """Return rows whose entities are the sport and food words, and 東京, which is the first half of a token."""
    rng, rows = random.Random(seed), []
    entity_types = {word: topic for topic in ("food", "sport") for word in TOPIC_WORDS[topic]}
    for _ in range(count):
        text, entities = "", []
        for _ in range(rng.randint(*word_count_range)):
            word = rng.choice(COMMON_WORDS if rng.random() < 0.6 else list(entity_types))
            if word in entity_types or word == "東京大学":
                end = len(text) + (len(word) if word in entity_types else 2)
                entities.append({"start": len(text), "end": end, "label": entity_types.get(word, "place")})
            text += word + " "
        rows.append({"text": text.strip(), "entities": entities})
    return rows


def generate_qa_rows(count, seed=0, word_count_range=(3, 9), unanswerable_fraction=0.0):
    """Return rows whose answer is the only food word in the passage, or 東京 inside 東京大学."""
    rng, rows = random.Random(seed), []
    for _ in range(count):
        passage = rng.choices(["el", "año", "de", "hoy", "the", "is", "gol"], k=rng.randint(*word_count_range))
        word = "" if rng.random() < unanswerable_fraction else rng.choice(["pan", "arroz", "김치", "東京大学"])
        index = rng.randint(0, len(passage))
        passage[index:index] = [word] if word else []
        answer = word.removesuffix("大学")
        answer_start = sum(len(preceding_word) + 1 for preceding_word in passage[:index])
        answers = [{"text": answer, "answer_start": answer_start}] if word else []
        rows.append({"question": "de hoy", "context": " ".join(passage), "answers": answers})
    return rows


def write_csv(path, rows):
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def save_random_model(model_type, head, tokenizer_directory, output_directory, **config_overrides):
    """Save a transformers model. Norms and biases are also random, so that tests detect swapped tensors."""
    tokenizer = load_tokenizer(tokenizer_directory)
    config = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 48}
    if model_type == "distilbert":
        config = {"dim": 32, "n_layers": 3, "n_heads": 2, "hidden_dim": 48}
    if model_type == "modernbert":
        config |= dict.fromkeys(["bos_token_id", "eos_token_id", "cls_token_id", "sep_token_id"], 2)
        config["local_attention"] = 8
    if model_type == "electra":
        config["embedding_size"] = 16
    if model_type.endswith("roberta"):
        config["type_vocab_size"] = 1
    config |= {"vocab_size": tokenizer.vocab_size, "pad_token_id": 0, "max_position_embeddings": 80, "num_labels": 3}
    torch.manual_seed(0)
    model = AUTO_CLASSES[head].from_config(transformers.AutoConfig.for_model(model_type, **config | config_overrides))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    model.save_pretrained(output_directory)
    shutil.copytree(
        tokenizer_directory, output_directory, ignore=shutil.ignore_patterns("clozekit.json"), dirs_exist_ok=True
    )
    return output_directory


def generate_examples(lengths, head, class_count, vocab_size, seed=0):
    rng = np.random.default_rng(seed)
    examples = []
    for length in lengths:
        positions = np.array([0]) if head == "classes" else np.flatnonzero(rng.random(length) < 0.3)
        tokens = {"ids": rng.integers(5, vocab_size, length), "segments": (np.arange(length) > length / 2).astype(int)}
        head_input = HeadInput(positions, rng.integers(0, class_count, len(positions)))
        examples.append(Batch(tokens, np.array([length]), {head: head_input}))
    return examples


UNICODE_EDGE_CASE_TEXT = st.lists(
    st.sampled_from(
        [
            *("año", "an\u0303o", "İ", "ΟΣ", "ﬁ", "x", "1,", "''", ".", "ab,", "c. ", "[SEP]", "<s>", "▁", "##"),
            *("東京", "大学", "ガラス", "カ\u3099", "ｶﾞ", "ｲ", "ﾞ", "゛", "㍿", "Ａ", "…", "。"),
            *("한국", "\u1112\u1161\u11ab", "ㅋ", "ㅠ", "갔다", "น้ำ", "हिन्दी", "😀", "👩\u200d🔬", "❤\ufe0f", "\u0301"),
            *(" ", " ", "  ", "\u3000", "\xa0", "\t", "\n", "\r", "\0", "\x01", "\x1c", "\u200b", "\xad", "\ufeff"),
        ]
    ),
    max_size=12,
).map("".join)


def assert_valid_offsets(tokenizer, text):
    """Assert that ids match `encode`, spans are ordered and cover all letters, and a token's span has its letters."""

    def extract_letters(string):
        return {
            letter
            for letter in unicodedata.normalize("NFKD", string).casefold()
            if unicodedata.category(letter) in ("Ll", "Lo")
        }

    tokens = tokenizer.tokenize(text)
    assert [token.id for token in tokens] == tokenizer.encode_to_ids([text])[0]
    assert all(0 <= token.start <= token.end <= len(text) for token in tokens)
    visible_tokens = [token for token in tokens if tokenizer.decode_token(token.id).strip()]
    assert all(left.start <= right.start and left.end <= right.end for left, right in pairwise(visible_tokens))
    covered_indices = {index for token in tokens for index in range(token.start, token.end)}
    assert covered_indices >= {index for index, character in enumerate(text) if extract_letters(character)}
    for token in tokens:
        if token.id != tokenizer.unknown_id:
            assert extract_letters(tokenizer.decode_token(token.id)) <= extract_letters(
                text[token.start : token.end]
            ), token


def write_beir_dataset(directory, queries, passages, judgments):
    """`judgments` has, for each split, rows of a query index, a passage index and a relevance."""
    for name, prefix, texts in [("queries", "q", queries), ("corpus", "d", passages)]:
        lines = (json.dumps({"_id": f"{prefix}{index}", "title": "", "text": text}) for index, text in enumerate(texts))
        (directory / f"{name}.jsonl").write_text("\n".join(lines))
    (directory / "qrels").mkdir(exist_ok=True)
    for split, rows in judgments.items():
        lines = ["query-id\tcorpus-id\tscore", *(f"q{query}\td{passage}\t{gain}" for query, passage, gain in rows)]
        (directory / "qrels" / f"{split}.tsv").write_text("\n".join(lines))
    return directory
