"""Locates and reads the public datasets."""

import csv
import gzip
import json
import os
import re
from pathlib import Path

from clozekit.data.columns import ColumnSelection
from clozekit.data.reader import load_records
from clozekit.data.splits import sample_records
from clozekit.tasks.registry import get_task_type

_SENTENCE_END = re.compile(r"。|\. |\[SEP\] ")


def parse_arguments(parser, requires_data=True):
    """Add `--data` to `parser`, and parse the command line."""
    help_text = "Directory of the public datasets. Default: $CLOZEKIT_DATA."
    if not requires_data:
        help_text += " Without it, the text and the models are synthetic."
    parser.add_argument("--data", type=Path, default=os.environ.get("CLOZEKIT_DATA") or None, help=help_text)
    arguments = parser.parse_args()
    if requires_data and not arguments.data:
        parser.error("pass --data or set CLOZEKIT_DATA")
    return arguments


def read_corpus(corpus_directory):
    """Return the text of a `raw-*` corpus: one paragraph per line, and a blank line between documents."""
    return gzip.decompress(next(corpus_directory.glob("*.txt.gz")).read_bytes()).decode()


def read_korquad(data_directory):
    """Return KorQuAD's training rows and test rows. Its licence forbids altered copies, so it is split in memory."""
    test_titles = set((data_directory / "ko/korquad/dev-titles.txt").read_text("utf-8").split())
    articles = json.loads(gzip.decompress((data_directory / "ko/korquad/KorQuAD_v1.0_dev.json.gz").read_bytes()))
    rows = [
        {"title": article["title"], "context": paragraph["context"], **question}
        for article in articles["data"]
        for paragraph in article["paragraphs"]
        for question in paragraph["qas"]
    ]
    train_rows = [row for row in rows if row["title"] not in test_titles]
    return train_rows, [row for row in rows if row["title"] in test_titles]


def read_jsick(data_directory, task):
    """Return JSICK's training rows and test rows, for `classify` or for `similarity`."""
    lines = gzip.decompress((data_directory / "ja/jsick/jsick.tsv.gz").read_bytes()).decode().splitlines()
    splits = {"train": [], "test": []}
    for row in csv.DictReader(lines, delimiter="\t", quoting=csv.QUOTE_NONE):
        label, score = row["entailment_label_Ja"], float(row["relatedness_score_Ja"])
        target = {"label": label} if task == "classify" else {"score": score}
        splits["test" if row["data"] == "test" else "train"].append(
            {"text": row["sentence_A_Ja"], "text2": row["sentence_B_Ja"], **target}
        )
    return list(splits.values())


def crop_to_answer_sentence(row):
    """Reduce the context to the sentence of the first answer, which makes the task feasible in a short run."""
    context, answer = row["context"], row["answers"][0]
    bounds = [0, *(match.end() for match in _SENTENCE_END.finditer(context)), len(context)]
    start = max(bound for bound in bounds if bound <= answer["answer_start"])
    end = min(bound for bound in bounds if bound >= answer["answer_start"] + len(answer["text"]))
    answers = [{"text": answer["text"], "answer_start": answer["answer_start"] - start}]
    return {"question": row["question"], "context": context[start:end], "answers": answers}


def sample_rows(task, path, row_count):
    """Return a seeded sample of the dataset at `path`, as dicts that clozekit and the references both accept."""
    records = load_records(get_task_type(task).record_schema, path, "utf-8", ColumnSelection()).rows
    return [_convert_record(task, record) for record in sample_records(records, row_count, 0)]


def _convert_record(task, record):
    match task:
        case "qa":
            answers = [{"text": record.text[start:end], "answer_start": start} for start, end, _ in record.answer_spans]
            return {"question": record.question, "context": record.text, "answers": answers}
        case "similarity":
            return {"text": record.text, "text2": record.text2, "score": record.score}
        case "tag":
            return {"text": record.text, "entities": record.entities}
        case "relation":
            subject_span, object_span = record.arguments
            return {"text": record.text, "label": record.label, "subject": subject_span[:2], "object": object_span[:2]}
    return {"text": record.text, "label": record.label}
