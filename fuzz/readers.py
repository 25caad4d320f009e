"""Fuzzes the readers with atheris. An input is a reader name, a file suffix, a newline and the file content."""

import logging
import random
import re
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["clozekit"]):
    from clozekit.data.columns import ColumnSelection
    from clozekit.data.corpus import TextCorpus
    from clozekit.data.gazetteer_rows import read_gazetteer
    from clozekit.data.input_rows import InputRowReader
    from clozekit.data.parsers.classes import CLASSIFICATION_SCHEMA
    from clozekit.data.parsers.questions import QUESTION_SCHEMA
    from clozekit.data.parsers.relations import RELATION_SCHEMA
    from clozekit.data.parsers.scores import SCORED_TEXT_SCHEMA, TEXT_SCHEMA
    from clozekit.data.parsers.tagged_text import TAGGED_TEXT_SCHEMA
    from clozekit.data.reader import load_records
    from clozekit.errors import ClozekitError
    from clozekit.schemas.options import FinetuneOptions, RunOptions
    from clozekit.schemas.parsing import parse_options
    from clozekit.schemas.recipes import read_recipe, substitute_variables

SCHEMAS = {
    "classify": CLASSIFICATION_SCHEMA,
    "similarity": SCORED_TEXT_SCHEMA,
    "texts": TEXT_SCHEMA,
    "tag": TAGGED_TEXT_SCHEMA,
    "relation": RELATION_SCHEMA,
    "qa": QUESTION_SCHEMA,
}
SPAN = '{"start": 0, "end": 3, "label": "PER", "text": "Ana"}'
SEEDS = [
    ("classify .csv", 'Title\n\nid,text,label\n1,"a, ""b""\nc",pos\n2,año,"[\'a\' \'b\']"\n'),
    ("classify .tsv", 'text\ttext2\tlabels\n"a\tb\tx|y\nc\td"\tx\ne\tf\t[0, 1]\n'),
    ("classify .jsonl", '{"id": 1, "text": "a", "label": [0, 1, 1]}\n{"text": "b", "label": {"x": null}}\n'),
    ("similarity .csv", "sentence_A_Ja;sentence_B_Ja;score_Ja\na;b;4,2\n"),
    ("texts .txt", "one, text\n\ntwo\n"),
    ("tag .conll", "-DOCSTART- O\n\nAna B-PER\n# O\n  O\n\n東 PER-B\n"),
    ("tag .conllu", "# newdoc\n# text = del\n1-2\tdel" + "\t_" * 8 + "\n1\tde\t_\tADP" + "\t_" * 6 + "\n"),
    ("tag .tsv", "## id\t서 울\nchar\ttag\n서\tB-LC\n \tI-LC\n울\tO\n"),
    ("tag .jsonl", f'{{"text": "Ana va", "entities": [{SPAN}, [4, 6, "X"]]}}\n'),
    ("tag .json", '[{"tokens": ["Ana", "va"], "ner_tags": ["B-PER", "O"]}]'),
    ("tag .ann", "T1\tPER 0 3;4 6\tAna va\nR1\tOf Arg1:T1 Arg2:T1\n"),
    ("relation .txt", '1\t"<e1>Ana</e1> en <e2>Lima</e2>"\nHome(e1,e2)\nComment:\n'),
    ("relation .csv", "text,subject,object,label\nAna va,\"{'word': 'Ana', 'start_idx': 0, 'end_idx': 2}\",va,x\n"),
    ("qa .csv", 'context,question,answer,answer_start\nAna va,q,"[""va""]",[4]\n'),
    (
        "qa .json",
        f'{{"data": [{{"paragraphs": [{{"context": "Ana", "qas": [{{"question": "q", "answers": [{SPAN}]}}]}}]}}]}}',
    ),
    ("qa .jsonl", '{"question": "q", "answer": "a", "timestamp": "2009", "documents": [{"text": "a", "score": 3}]}\n'),
    ("corpus .txt", "one\ntwo\n\nthree\n"),
    ("corpus .tsv", "text\ttext2\na\tb\n"),
    ("gazetteer .csv", "name,type,aliases\nLima,place,a|b\n"),
    ("config .toml", 'task = "tag"\nmodel = "m"\ntrain = ["a"]\nout = "o"\nlr = 1e-4\nclass-weights = "a=2"\n'),
    ("config .json", '{"task": "qa", "model": "m", "train": "a", "out": "o", "warmup": 0.1, "text": 1}'),
    ("recipe .toml", '[values]\na = [1]\n[steps.b]\nverb = "c"\nd = "${a}$$"\n[profiles.full]\nskip = []\n'),
]
EDGE_CASES = ["", '""', "null", "true", "[]", "{}", "[[]]", '{"a": []}', "-1", "0", "1.5", "1e999", "²", "9" * 5000]
EDGE_CASES += ['"\\ud800"', '"\\u0000"', '" "', '"~a"', '"[1]"', "\t", "\n", "\r", "\0", "\u3000", "\ufeff", '"', ","]
VALUE_PATTERN = re.compile(rb'"[^"]*"|\[[^][]*\]|\{[^{}]*\}|[\w.-]+|$')


def mutate_input(data, max_size, seed):
    """Byte mutations rarely leave JSON or TOML valid, so half of the mutations replace an entire value."""
    (header, _, content), rng = data.partition(b"\n"), random.Random(seed)
    if rng.random() < 0.5:
        return (header + b"\n" + atheris.Mutate(content, max_size))[:max_size]
    target, source = (VALUE_PATTERN.search(content, rng.randint(0, len(content))) for _ in range(2))
    replacement = source[0] if rng.random() < 0.2 else rng.choice(EDGE_CASES).encode()
    return (header + b"\n" + content[: target.start()] + replacement + content[target.end() :])[:max_size]


def read_file(reader_name, path):
    if reader_name == "corpus":
        list(TextCorpus.from_patterns([path], "utf-8", has_pairs=path.suffix == ".tsv"))
    elif reader_name == "gazetteer":
        read_gazetteer(str(path), "utf-8")
    elif reader_name == "config":
        parse_options(FinetuneOptions, {"config": path})
    elif reader_name == "recipe":
        steps, values = read_recipe(RunOptions(recipe=path))
        substitute_variables([step.settings for step in steps], values)
    else:
        with suppress(ClozekitError):
            list(InputRowReader(SCHEMAS[reader_name], ColumnSelection(labelled=False)).iter_blocks(path))
        for columns in ({}, {"text": "1", "label": "2"}):
            with suppress(ClozekitError):
                for record in load_records(SCHEMAS[reader_name], path, "utf-8", ColumnSelection(columns)).rows:
                    span_lists = (record.entities, record.words, record.arguments, record.answer_spans)
                    spans = [span for span_list in span_lists for span in span_list or ()]
                    assert all(0 <= start < end <= len(record.text) for start, end, _ in spans), record


def run_input(data):
    """Read one input. Any exception other than `ClozekitError` is a failure."""
    header, _, content = data.partition(b"\n")
    if (header := header.decode(errors="replace")) not in dict(SEEDS):
        return
    reader_name, suffix = header.split()
    with tempfile.TemporaryDirectory() as directory, suppress(ClozekitError):
        if suffix == ".ann":
            Path(directory, "a.txt").write_bytes(b"Ana va\r\nen Lima")
        (path := Path(directory, f"a{suffix}")).write_bytes(content)
        read_file(reader_name, path)


if __name__ == "__main__":
    logging.disable()
    (corpus_directory := Path(sys.argv[1])).mkdir(parents=True, exist_ok=True)
    for index, (header, content) in enumerate(SEEDS):
        (corpus_directory / f"seed-{index}").write_bytes(f"{header}\n{content}".encode())
    atheris.Setup(
        [*sys.argv, "-timeout=20", "-max_len=6000", "-len_control=0", f"-artifact_prefix={corpus_directory}-"],
        run_input,
        custom_mutator=mutate_input,
    )
    atheris.Fuzz()
