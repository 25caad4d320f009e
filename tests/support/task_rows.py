"""Generated rows for every task variant."""

import random

from support.samples import TOPIC_WORDS, generate_classification_rows, generate_entity_rows, generate_qa_rows


def _generate_row_pairs(count, seed):
    return zip(generate_classification_rows(count, seed), generate_classification_rows(count, seed + 9), strict=True)


def generate_similarity_rows(count, seed):
    return [
        {"text": first["text"], "text2": second["text"], "score": 4 if first["label"] == second["label"] else 1}
        for first, second in _generate_row_pairs(count, seed)
    ]


def generate_text_score_rows(count, seed):
    scores = {"food": 10, "sport": 50, "weather": 90}
    return [{"text": row["text"], "score": scores[row["label"]]} for row in generate_classification_rows(count, seed)]


def generate_multi_label_rows(count, seed):
    return [
        {"text": f"{first['text']} {second['text']}", "labels": sorted({first["label"], second["label"]})}
        for first, second in _generate_row_pairs(count, seed)
    ]


def generate_relation_rows(count, seed):
    relations = {"food": "no_relation", "sport": "plays", "weather": "suffers"}
    rows = generate_classification_rows(count, seed)
    return [{"text": f"<e1>Ana</e1> {row['text']} <e2>Eva</e2>", "label": relations[row["label"]]} for row in rows]


def generate_word_tag_rows(count, seed):
    sentences = [row["text"].split() for row in generate_classification_rows(count, seed)]
    return [{"tokens": words, "tags": ["DET", "NOUN"] * (len(words) // 2)} for words in sentences]


def generate_squad2_rows(count, seed):
    return generate_qa_rows(count, seed, unanswerable_fraction=0.3)


def generate_nested_entity_rows(count, seed):
    """The token 東京大学 is an entity, and so is each of its halves. A food after "el" is inside a dish."""
    rows = generate_entity_rows(count, seed)
    for row in rows:
        for start, end, label in [entity.values() for entity in row["entities"]]:
            if label == "place":
                spans = [(start, end + 2, "school"), (end, end + 2, "place")]
            else:
                spans = [(start - 3, end, "dish")] * (label == "food" and row["text"][:start].endswith("el "))
            row["entities"] += [dict(zip(("start", "end", "label"), span, strict=True)) for span in spans]
    return rows


def generate_choice_rows(count, seed):
    """Return rows with 2 to 4 choices, of which only the correct one is a food."""
    rng, rows = random.Random(seed), []
    for row in generate_classification_rows(count, seed):
        choices = rng.sample(TOPIC_WORDS["sport"] + TOPIC_WORDS["weather"], rng.randint(1, 3))
        choices.insert(label := rng.randint(0, len(choices)), rng.choice(TOPIC_WORDS["food"]))
        rows.append({"question": row["text"], "choices": choices, "label": label})
    return rows


def generate_retrieval_rows(count, seed):
    """Return two queries per passage, each with two of its words."""
    rng, rows = random.Random(seed), []
    while len(rows) < count:
        words = rng.sample([word for words in TOPIC_WORDS.values() for word in words], 4)
        rows += [{"query": " ".join(words[start::2]) + "?", "passage": " de ".join(words)} for start in (0, 1)]
    return rows[:count]


# Variant name -> (task, row generator, additional finetune options).
TASK_VARIANTS = {
    "classify": ("classify", generate_classification_rows, {}),
    "multi-label": ("classify", generate_multi_label_rows, {}),
    "similarity": ("similarity", generate_similarity_rows, {}),
    "siamese": ("similarity", generate_similarity_rows, {"siamese": True}),
    "single-text": ("similarity", generate_text_score_rows, {}),
    "relation": ("relation", generate_relation_rows, {}),
    "tag": ("tag", generate_entity_rows, {}),
    "nested": ("tag", generate_nested_entity_rows, {}),
    "words": ("tag", generate_word_tag_rows, {}),
    "qa": ("qa", generate_squad2_rows, {}),
    "multiple-choice": ("multiple-choice", generate_choice_rows, {}),
    "retrieve": ("retrieve", generate_retrieval_rows, {}),
}
