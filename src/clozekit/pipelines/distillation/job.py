"""Turns a teacher, a student and their data into a fine-tuning job whose targets are the teacher's outputs."""

import logging
import random
import shutil
from collections.abc import Sequence
from itertools import batched
from pathlib import Path

import numpy as np

from clozekit.batching.batch import Batch, InMemoryDataset
from clozekit.errors import ClozekitError
from clozekit.inference.model import LoadedModel
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.config import STATES_HEAD
from clozekit.modeling.distillation import add_states_head, use_distillation_losses
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.pipelines.distillation.student import Student, has_pair_inputs
from clozekit.pipelines.distillation.targets import TargetBuilder
from clozekit.pipelines.distillation.teacher_outputs import compute_teacher_outputs
from clozekit.pipelines.distillation.transfer_set import TransferEncoder
from clozekit.pipelines.finetuning import FinetuneJob
from clozekit.pipelines.finetuning_data import EncodedData, FinetuneData
from clozekit.pipelines.finetuning_plan import FinetunePlan
from clozekit.pipelines.training_run import TrainingContext
from clozekit.reporting.run_warnings import log_findings
from clozekit.schemas.options import DistillOptions
from clozekit.schemas.records import Record
from clozekit.storage.fingerprint import compute_digest
from clozekit.storage.hub import get_base_model_name
from clozekit.tasks.diagnostics import diagnose_splits
from clozekit.training.defaults import build_distillation_config

log = logging.getLogger(__name__)

_CALIBRATION_TOKENS, _CALIBRATION_BATCH_SIZE = 8192, 4
_FULL_DEPTH_LR_FACTOR = 0.25


def build_distillation_job(
    context: TrainingContext,
    teacher: LoadedModel,
    student: Student,
    encoder: TransferEncoder,
    data: FinetuneData,
    unlabeled: Sequence[Record],
) -> FinetuneJob:
    options, task = context.options, student.task
    assert isinstance(options, DistillOptions)
    assert isinstance(teacher.backend, TorchBackend)
    splits = {name: task.encode_records(records) for name, records in data.splits.items()}
    log_findings(findings := diagnose_splits(task, splits, has_teacher=True))
    examples, row_counts = encoder.build_transfer_set(
        data.splits["train"], unlabeled, student.read_word_embeddings(teacher.backend), options.seed
    )
    teacher_inputs = [example.teacher_input for example in examples]
    token_counts = np.array([len(example.student_input) for example in examples])
    lr_factor = _compute_lr_factor(student, data.splits["train"])
    config = build_distillation_config(
        options, student.encoder_config, token_counts, lr_factor, task.defaults.distillation_factor
    )
    inputs_digest = compute_digest([example.tokens["ids"].tolist() for example in teacher_inputs])[:16]
    context.pin_settings({"student": student.describe_shape(), "transfer set": inputs_digest})
    row_summary = ", ".join(f"{count:,} {name}" for name, count in row_counts.items() if count)
    log.info(f"Distilling on {context}, into {student.describe_shape()}.\n{row_summary} rows; {config}.")

    teacher_size = teacher.backend.network.config.hidden_size
    add_states_head(teacher.backend.network, teacher_size)
    directory = (
        context.scratch_directory / f"distillation-{compute_digest(inputs_digest, student.describe_shape())[:16]}"
    )
    state_bytes = 2 * teacher_size * int(token_counts.sum()) * encoder.aligns_tokens
    if not directory.exists() and state_bytes > (free_bytes := shutil.disk_usage(context.scratch_directory).free):
        raise ClozekitError(
            f"The teacher's hidden states need {state_bytes / 1e9:,.1f} GB in {options.out}, which has "
            f"{free_bytes / 1e9:,.1f} GB free. Choose another --out, or use fewer rows with --limit."
        )
    outputs = compute_teacher_outputs(teacher.backend, teacher_inputs, directory, context.process_group)
    network = _build_network(context, teacher.backend, student, teacher_inputs, directory / "student")
    if encoder.aligns_tokens and STATES_HEAD not in network.head_configs:
        add_states_head(network, teacher_size)
    use_distillation_losses(network)
    losses = {head: head_config.loss for head, head_config in network.head_configs.items()}
    builder = TargetBuilder.from_outputs(task, losses, outputs)
    dataset = InMemoryDataset(
        [
            builder.build_example(example.student_input, logits, example.gold_example)
            for example, logits in zip(examples, outputs, strict=True)
        ]
    )
    assert task.spec.max_length
    plan = FinetunePlan(
        base_model=student.source,
        base_model_name=get_base_model_name(options.student or options.teacher) or student.source.manifest.base_model,
        data=data,
        encoded_data=EncodedData(task, splits, findings, task.spec.max_length),
        dataset=dataset,
        model_config=student.config,
        training_config=config,
        fits_head=student.fits_head,
        uses_current_defaults=True,
    )
    return FinetuneJob(context, plan, network)


def _compute_lr_factor(student: Student, train: Sequence[Record]) -> float:
    """A student with most of the teacher's layers starts close to it, and a high learning rate would undo that."""
    factor = 0.5 if student.task.reads_all_tokens or has_pair_inputs(student.task, train) else 1.0
    teacher_layer_count = student.source.config.with_pooled_head(False).build_encoder_config().num_layers
    kept_fraction = student.encoder_config.num_layers / teacher_layer_count if student.is_derived else 0
    return factor * float(np.interp(kept_fraction, (0.5, 1), (1, _FULL_DEPTH_LR_FACTOR)))


def _build_network(
    context: TrainingContext, teacher: TorchBackend, student: Student, examples: Sequence[Batch], directory: Path
) -> AnyNetwork:
    dropout, seed = context.options.dropout or 0.0, context.options.seed
    if not student.is_derived or student.config.uses_adapter:
        return student.load_network(dropout, seed)
    count = -(-_CALIBRATION_TOKENS * len(examples) // sum(map(len, examples)))
    sample = random.Random(seed).sample(examples, min(count, len(examples)))
    batches = list(map(Batch.concatenate, batched(sample, _CALIBRATION_BATCH_SIZE)))
    return student.derive_network(teacher, batches, dropout, directory, context.process_group)
