"""Writes a saved model's README.md from its manifest, so the card contains no training row and no local path."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from clozekit.reporting.tables import ReportTable, build_nested_table, escape_markdown
from clozekit.reporting.teacher_comparison import build_comparison_table, describe_comparison
from clozekit.reporting.usage import render_usage
from clozekit.schemas.manifest import MODEL_CARD_FILE, Manifest
from clozekit.tasks.base import Task
from clozekit.tasks.diagnostics import MIN_DEV_ROWS
from clozekit.tasks.registry import build_task
from clozekit.tokens.tokenizer import Tokenizer
from clozekit.tokens.words import format_segmenter

_SETTING_NAMES = ("optimizer", "lr", "first_batch_size", "batch_size", "weight_decay", "seed")
_MAX_LABELS = 100
_FLOAT_FORMAT = ".4g"
_ENCODER_USAGE = "```sh\nclozekit finetune classify --model MODEL --train train.csv --out runs/topics\n```"


def write_model_card(manifest: Manifest, tokenizer: Tokenizer, model_directory: Path) -> None:
    """Write the card. The model's other files must already be in `model_directory`."""
    task = build_task(manifest, tokenizer) if manifest.task else None
    metadata = {
        "library_name": "clozekit",
        "pipeline_tag": task and task.pipeline_tag,
        # The repository's name, without a subdirectory or revision.
        "base_model": "/".join((manifest.base_model or "").partition("@")[0].split("/")[:2]),
    }
    origin = f", from {escape_markdown(manifest.base_model)}" if manifest.base_model else ""
    summary = f"{task.description if task else 'An encoder'}, made with clozekit{origin}."
    if manifest.export:
        summary += f" It is exported to ONNX{' in int8' if manifest.export.int8 else ''}, and runs without torch."
    sections = {
        "Usage": render_usage(task, manifest, model_directory) if task else _ENCODER_USAGE,
        "Differences in other runtimes": _render_ablations(task, manifest) if task else "",
        "Data": _render_fields(manifest.data) + _render_labels(manifest.labels if task and task.known_labels else []),
        "Settings": _render_fields(_get_settings(manifest)),
        "Metrics": _render_metrics(task, manifest) if task else "",
        "Comparison with the teacher": _render_teacher_comparison(manifest),
        "Comparison with the original model": _render_fields(manifest.export.check) if manifest.export else "",
    }
    blocks = [
        "\n".join(["---", *(f"{key}: {json.dumps(value)}" for key, value in metadata.items() if value), "---"]),
        "# Model card",
        summary,
        *(f"## {title}\n\n{text.strip()}" for title, text in sections.items() if text),
    ]
    (model_directory / MODEL_CARD_FILE).write_text("\n\n".join(blocks) + "\n", encoding="utf-8")


def _render_ablations(task: Task, manifest: Manifest) -> str:
    """Describe the features that only clozekit has, with their effect if the dev rows needed them."""
    is_truncated = not task.splits_long_texts or (manifest.truncation_side and manifest.stride is None)
    if task.is_pretraining or is_truncated:
        return ""
    features = {
        "without_windows": "A text that exceeds the model's length is truncated, not split into windows",
        **({"without_exact_spans": task.token_spans_description} if task.character_head else {}),
    }
    if not (scores := manifest.result.get("ablations")):
        return " ".join(f"{description}." for description in features.values())
    rows = [
        [description, scores.get(key, scores["score"]), f"{scores.get(key, scores['score']) - scores['score']:+.4f}"]
        for key, description in features.items()
    ]
    header = ["", f"{task.main_metric} on {scores['rows']:,} dev rows", "Change"]
    return ReportTable(header, [["In clozekit", scores["score"], ""], *rows], _FLOAT_FORMAT).render_markdown()


def _get_settings(manifest: Manifest) -> dict[str, Any]:
    word_rules = manifest.tokenizer and manifest.tokenizer.rules
    return {
        **{"learning_rate" if name == "lr" else name: manifest.settings.get(name) for name in _SETTING_NAMES},
        "optimizer_steps": manifest.result.get("steps"),
        "max_length": manifest.max_length,
        "segmenter": word_rules and format_segmenter(word_rules),
        "entity_tags_from": manifest.linker and manifest.linker.kind,
        "null_threshold": manifest.null_threshold,
        "min_score": manifest.min_score or None,
    }


def _render_metrics(task: Task, manifest: Manifest) -> str:
    splits = [split for split in ["dev", "out_of_fold", "test"] if split in manifest.result]
    metrics = {split: manifest.result[split]["metrics"] for split in splits}
    if not metrics:
        return "The model was trained on all rows, so it has no scores." if "best_step" in manifest.result else ""
    notes = ["These are the metrics of the original model, before the export."] if manifest.export else []
    if manifest.result.get("dev", {}).get("is_estimate"):
        notes.append(
            "All rows were trained on, so `dev` is an estimate: the out-of-fold scores of the linear head that "
            "fine-tuning started from."
        )
    elif not task.is_pretraining and "dev" in metrics and manifest.result["dev"]["rows"] >= MIN_DEV_ROWS:
        notes.append("The dev split selected the epoch, so its scores are slightly optimistic.")
    if folds := manifest.result.get("folds"):
        notes.append(
            f"The mean {folds['metric']} of {len(folds['scores'])} cross-validation folds is {folds['mean']:.3f}, with "
            f"a 95% confidence interval of {folds['low']:.3f} to {folds['high']:.3f}. `out_of_fold` pools the "
            "predictions of the folds' models. This model was then trained on all rows."
        )
    notes += [f"Flagged: `{flag}`." for flag in manifest.result.get("flags", []) + (folds["flags"] if folds else [])]
    table = build_nested_table(metrics, float_format=_FLOAT_FORMAT).transpose()
    return f"{table.render_markdown()}\n\n{' '.join(notes)}"


def _render_teacher_comparison(manifest: Manifest) -> str:
    if manifest.export or not (comparison := manifest.result.get("comparison")):
        return ""
    return f"{build_comparison_table(comparison).render_markdown()}\n\n{describe_comparison(comparison)}"


def _render_labels(labels: list[str]) -> str:
    suffix = f" and {len(labels) - _MAX_LABELS:,} more" if len(labels) > _MAX_LABELS else ""
    return f"\n\nLabels: {', '.join(map(escape_markdown, labels[:_MAX_LABELS]))}{suffix}." if labels else ""


def _render_fields(fields: Mapping[str, Any]) -> str:
    rows = [[name.replace("_", " "), value] for name, value in fields.items() if value is not None]
    return ReportTable(["", ""], rows, _FLOAT_FORMAT).render_markdown()
