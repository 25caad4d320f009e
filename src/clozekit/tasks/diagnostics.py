"""Aggregates the issues of a dataset and its tokenization into the findings that `check` reports."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from clozekit.errors import format_values
from clozekit.schemas.records import Record
from clozekit.tasks.base import EncodedRecord, Task
from clozekit.tasks.common.issues import IssueKind
from clozekit.tasks.common.labels import count_labels
from clozekit.tasks.common.prediction_errors import NO_LABEL
from clozekit.tokens.faults import token_faults

_UNKNOWN_TOKENS = IssueKind(
    "unknown_tokens",
    "contain text that the tokenizer maps to its unknown token",
    "Choose a model whose vocabulary covers this script.",
)
_STRIPPED_MARKS = IssueKind(
    "lost_marks",
    "lose accents, voicing marks or Hangul syllables in tokenization, so different words get the same ids",
    "Choose a cased or multilingual model.",
    0.1,
)
_SPLIT_KANJI = IssueKind(
    "split_kanji",
    "have words that the tokenizer splits into single kanji, which reduced other models' scores by 1 to 4 points",
    "Choose a model with a Japanese or SentencePiece vocabulary.",
    0.1,
)
_TOKENIZER_ISSUE_KINDS = {kind.name: kind for kind in (_UNKNOWN_TOKENS, _STRIPPED_MARKS, _SPLIT_KANJI)}
_RARE_LABELS = IssueKind(
    "rare_labels", "have a label with very few examples", "Add examples, or merge the label into another.", 0.02
)
_UNSEEN_LABELS = IssueKind(
    "unseen_labels",
    "have a label that is not in the training data, so it is scored as an error",
    "Correct the label, or add training rows that have it.",
)
_LABELS_UNKNOWN_TO_TEACHER = IssueKind(
    _UNSEEN_LABELS.name,
    "have a label that the teacher lacks, so the student cannot learn it",
    "Correct the label, or fine-tune a teacher on rows that have it.",
)
_CONFLICTING_LABELS = IssueKind(
    "conflicting_labels",
    "have the same text as a row with a different label, so no model can predict both",
    "Keep one label per text or, if a text can have several classes, write them as a list in one row.",
    0.05,
)
_SMALL_DEV = IssueKind(
    "small_dev",
    "are too few to select an epoch, so the last epoch is kept, and their score is unreliable",
    "Pass more rows with --dev, or increase --dev-fraction.",
)
MIN_DEV_ROWS = 10
_MAX_EXAMPLES = 3
_MIN_LABEL_COUNT = 5
_SERIOUS_UNKNOWN_TOKEN_FRACTION = 0.005

Finding = dict[str, Any]
_Occurrences = dict[IssueKind, list[tuple[Record, str]]]  # each affected record, with the issue's detail


def diagnose_splits(
    task: Task, encoded_splits: Mapping[str, Sequence[EncodedRecord]], has_teacher: bool = False
) -> list[Finding]:
    """Return the findings for the train split and the optional dev and test splits, the serious ones first.

    With `has_teacher`, the model learns the labels of `task`, whichever labels the train split has.
    """
    splits = {split: [encoded.record for encoded in encoded_splits[split]] for split in encoded_splits}
    label_counts = count_labels(splits["train"], task.get_target_labels)
    learned_labels = task.known_labels if has_teacher else label_counts
    unseen_kind = _LABELS_UNKNOWN_TO_TEACHER if has_teacher else _UNSEEN_LABELS
    findings = list(_diagnose_tokenization(task, [record for records in splits.values() for record in records]))
    for split, records in splits.items():
        occurrences = _group_issues(encoded_splits[split])
        for record in records:
            for label in dict.fromkeys(task.get_gold_labels(record)):
                if label not in learned_labels:
                    occurrences[unseen_kind].append((record, repr(label)))
                elif split == "train" and label_counts[label] < _MIN_LABEL_COUNT:
                    frequency = "once" if label_counts[label] == 1 else f"{label_counts[label]} times"
                    occurrences[_RARE_LABELS].append((record, f"{label!r} occurs only {frequency}"))
        if conflicts := list(_find_label_conflicts(task, records)):
            occurrences[_CONFLICTING_LABELS] = conflicts
        findings += _summarize_occurrences(occurrences, split, len(records))
    if 0 < (row_count := len(splits.get("dev", ()))) < MIN_DEV_ROWS:
        finding = _build_finding(_SMALL_DEV, "dev", row_count, row_count, [])
        findings.append(finding | {"message": f"{row_count} dev rows {_SMALL_DEV.description}"})
    return sorted(findings, key=lambda finding: not finding["serious"])


def diagnose_evaluation_data(task: Task, encoded_records: Sequence[EncodedRecord]) -> list[Finding]:
    occurrences, known_labels = _group_issues(encoded_records), task.known_labels
    for encoded in encoded_records:
        for label in task.get_gold_labels(encoded.record):
            if label not in known_labels:
                occurrences[_UNSEEN_LABELS].append((encoded.record, repr(label)))
    return list(_summarize_occurrences(occurrences, "", len(encoded_records)))


def format_finding(finding: Mapping[str, Any]) -> str:
    examples = "".join(f"\n    {example}" for example in finding["examples"])
    return f"{finding['message']}.{examples}\n  {finding['remedy']}"


def _group_issues(encoded_records: Sequence[EncodedRecord]) -> _Occurrences:
    occurrences: _Occurrences = defaultdict(list)
    for encoded in encoded_records:
        for kind, detail in encoded.issues:
            occurrences[kind].append((encoded.record, detail))
    return occurrences


def _find_label_conflicts(task: Task, records: Sequence[Record]) -> Iterator[tuple[Record, str]]:
    """Yield each record whose inputs also occur with other labels."""
    records_by_inputs = defaultdict(list)
    for record in records:
        records_by_inputs[record.inputs].append(record)
    for duplicates in records_by_inputs.values():
        label_sets = {frozenset(task.get_gold_labels(record)) for record in duplicates}
        if len(label_sets) > 1:
            names = sorted(", ".join(sorted(labels)) or NO_LABEL for labels in label_sets)
            detail = f"{duplicates[0].text[:40]!r} has the labels {format_values(names, _MAX_EXAMPLES)}"
            yield from ((record, detail) for record in duplicates)


def _diagnose_tokenization(task: Task, records: Sequence[Record]) -> Iterator[Finding]:
    record_texts = [record.texts for record in records]
    unique_texts = list(dict.fromkeys(text for texts in record_texts for text in texts))
    for issue in token_faults(task.tokenizer, unique_texts):
        kind, affected_texts = _TOKENIZER_ISSUE_KINDS[issue.kind], {unique_texts[index] for index in issue.rows}
        indices = [index for index, texts in enumerate(record_texts) if not affected_texts.isdisjoint(texts)]
        examples = [", ".join(issue.examples), f"first at {records[indices[0]].location}"]
        finding = _build_finding(kind, "", len(indices), len(records), examples)
        if kind is _UNKNOWN_TOKENS:  # measured in tokens, since one unknown symbol barely affects a long text
            finding["message"] += f" ({issue.share:.2%} of the tokens)"
            finding["serious"] = issue.share >= _SERIOUS_UNKNOWN_TOKEN_FRACTION
        yield finding


def _summarize_occurrences(occurrences: _Occurrences, split: str, row_count: int) -> Iterator[Finding]:
    for kind, pairs in occurrences.items():
        first_locations = {detail: record.location for record, detail in reversed(pairs)}
        frequent_details = Counter(detail for _, detail in pairs).most_common(_MAX_EXAMPLES)
        examples = [f"{first_locations[detail]}: {detail}" for detail, _ in frequent_details]
        yield _build_finding(kind, split, len({id(record) for record, _ in pairs}), row_count, examples)


def _build_finding(kind: IssueKind, split: str, affected_count: int, row_count: int, examples: list[str]) -> Finding:
    return {
        "kind": kind.name,
        "split": split or None,
        "rows": affected_count,
        "share": affected_count / row_count,
        "serious": affected_count / row_count >= kind.serious_fraction,
        "message": f"{affected_count:,} of {row_count:,} {f'{split} rows'.strip()} {kind.description}",
        "examples": examples,
        "remedy": kind.remedy,
    }
