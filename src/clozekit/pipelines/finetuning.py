"""Fine-tunes one model on one labelled dataset, for `finetune` and for each trial of `sweep`."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from clozekit.evaluation.result_store import EvaluatedRun, Trial
from clozekit.inference.ablation import compute_ablation_scores
from clozekit.inference.model_directory import save_model_tokenizer
from clozekit.inference.predictor import IndexedLogits, iter_record_logits, sort_outputs
from clozekit.modeling.backend import TorchBackend
from clozekit.modeling.distillation import remove_states_head
from clozekit.modeling.heads import EmbeddingHead
from clozekit.modeling.pooled_head import freeze_pooling
from clozekit.modeling.serialization.embedding_modules import save_cross_encoder_prompt, save_embedding_modules
from clozekit.modeling.serialization.saving import rescale_outputs, save_network
from clozekit.modeling.serialization.weights import load_network
from clozekit.modeling.transformers_adapter import AnyNetwork
from clozekit.pipelines.classifier_head import ClassifierHead
from clozekit.pipelines.finetuning_plan import FinetunePlan
from clozekit.pipelines.training_run import TrainingContext, TrainingJob
from clozekit.reporting.model_card import write_model_card
from clozekit.reporting.run_warnings import flag_training_issues
from clozekit.schemas.events import EvaluationEvent
from clozekit.schemas.manifest import Manifest
from clozekit.tasks.base import EncodedRecord, Logits, RecordLogitPairs, Task
from clozekit.tasks.bi_encoder import EMBEDDING_HEAD
from clozekit.tasks.common.metric_reports import MetricReport
from clozekit.tasks.diagnostics import MIN_DEV_ROWS
from clozekit.tasks.registry import build_task


def compute_objective(task: Task, metrics: Mapping[str, float]) -> float:
    """Return the task's selection key as a scalar."""
    score, tie_breaker = task.get_selection_key(metrics)
    return score + 1e-9 * tie_breaker


class FinetuneJob:
    """After `training_job`, call `finish_training`, `evaluate_final_model` and `save_model`.

    The network is loaded from the plan's base model, unless one is passed.
    """

    def __init__(self, context: TrainingContext, plan: FinetunePlan, network: AnyNetwork | None = None) -> None:
        self._context, self._plan = context, plan
        self._task, self._splits = plan.encoded_data.task, plan.encoded_data.splits
        self._config, self._head = context.restore_config(plan.training_config), None
        model_config = plan.model_config.with_dropout(0.0 if self._config.disables_dropout else None)
        network = network or load_network(
            plan.base_model.path, model_config, *self._task.heads, new_head_seed=context.options.seed
        )
        self._backend = TorchBackend(network, context.device_context)
        self._backend.network.set_trainable_token_ids(plan.dataset.get_unique_token_ids())
        if self._task.predicts_classes:
            cache = {} if plan.feature_cache is None else plan.feature_cache
            self._head = ClassifierHead(self._task, self._backend, context.process_group, self._iter_logits, cache)
            if plan.fits_head or plan.model_config.has_pooled_head:
                freeze_pooling(network)
            if plan.fits_head:
                self._head.fit([encoded.record for encoded in self._splits["train"]], self._config)
        selection_key = self._task.get_selection_key if len(self._splits.get("dev", ())) >= MIN_DEV_ROWS else None
        self.training_job = TrainingJob(
            self._backend, plan.dataset, self._config, self._evaluate_dev, plan.resolved_options, selection_key
        )
        self._result: dict[str, Any] = {}

    @property
    def saved_task(self) -> Task:
        """The task of the saved model, with its fitted thresholds."""
        task = self._task.with_spec(max_length=self._plan.encoded_data.saved_max_length)
        return build_task(
            task.spec,
            task.tokenizer,
            linker=task.linker,
            is_third_party=task.is_third_party,
            length_limit=task.length_limit,
        )

    def _evaluate_dev(self) -> tuple[dict[str, float], dict[str, Any]]:
        """Return the dev metrics and details. Without a dev split, an evaluation records only its step and epoch."""
        if "dev" not in self._splits:
            return {}, {}
        task, outputs = self._task, self._iter_dev_outputs()
        if task.fits_decoding:
            outputs = list(outputs)
            task = task.fit_decoding(outputs)
        report = task.compute_metrics(outputs)
        return report.metrics, {"details": report.details, "only_answer": report.constant_prediction}

    def _iter_dev_outputs(self) -> RecordLogitPairs:
        encoded_records = self._splits["dev"]
        return ((encoded_records[index], logits) for index, logits in self._iter_logits(encoded_records))

    def _calibrate_head(self, head: ClassifierHead) -> MetricReport | None:
        """Calibrate on the rows that did not train. Return the dev report after calibration, if there are dev rows."""
        head.transfer_calibration()
        if "dev" in self._splits:
            return self._task.compute_metrics(head.calibrate(list(self._iter_dev_outputs())))
        if self._plan.out_of_fold_outputs:
            head.calibrate(self._plan.out_of_fold_outputs)
        return None

    def finish_training(self, evaluations: Sequence[EvaluationEvent]) -> Trial:
        """Adopt the thresholds of the best evaluation or of the out-of-fold logits, and return the run's summary."""
        task, last = self._task, evaluations[-1]
        best = next((evaluation for evaluation in reversed(evaluations) if evaluation.is_best), last)
        self._result = {"steps": last.step, "best_step": best.step, "flags": []}
        report = self._calibrate_head(self._head) if self._head else None
        if "dev" in self._splits:
            report = report or MetricReport(best.metrics, best.details["details"], best.details["only_answer"])
            fitted_values = {name: report.details[name] for name in task.fitted_fields if name in report.details}
            self._task = task.with_spec(**fitted_values)
            self._result["dev"] = self._summarize_split("dev", report)
            self._result["flags"] = flag_training_issues(evaluations, task.main_metric, report.constant_prediction)
        elif self._head and self._plan.data.estimates_dev:
            self._head.log_estimate_issues()
            self._result["dev"] = self._head.summarize_estimate()
        elif task.fits_decoding and self._plan.out_of_fold_outputs:
            self._task = task.fit_decoding(self._plan.out_of_fold_outputs)
        return Trial(
            seed=self._config.seed,
            used={
                "lr": self._config.lr,
                "batch_size": self._config.batch_size,
                "epochs": round(last.epoch, 2),
                "max_length": task.spec.max_length,
            },
            dev=report.metrics if report else {},
            value=compute_objective(task, best.metrics) if best.metrics else 0.0,
            curve=[(evaluation.epoch, evaluation.metrics) for evaluation in evaluations if evaluation.metrics],
        )

    def compute_test_logits(self) -> list[Logits]:
        """Return the logits of each row of the test split. In a run of --folds, that split is the fold."""
        return [logits for _, logits in sort_outputs(self._splits["test"], self._iter_logits(self._splits["test"]))]

    def evaluate_final_model(self) -> EvaluatedRun:
        """Return the metrics and per-row outcomes of the test split, or else of dev, or else of the dev estimate."""
        split, start_time = self._plan.data.evaluation_split, time.perf_counter()
        if not split:
            assert self._head
            return self._head.build_estimated_run(self._config.seed)
        outputs = sort_outputs(self._splits[split], self._iter_logits(self._splits[split]))
        outcomes, seconds = self._task.decode_outcomes(outputs), time.perf_counter() - start_time
        report = self._task.compute_metrics(outputs)
        self._result.setdefault(split, self._summarize_split(split, report))
        return EvaluatedRun(
            seed=self._config.seed,
            metrics=report.metrics,
            outcomes=outcomes,
            null_threshold=self._task.spec.null_threshold,
            flags=self._result["flags"],
            rows_per_second=len(outcomes) / seconds,
        )

    def save_model(self, fold_result: Mapping[str, Any] | None = None) -> Manifest:
        """Write the model to the staging directory, and return its manifest. `fold_result` is added to its result."""
        task, plan, directory = self._task, self._plan, self._context.staging_directory
        result = {**(fold_result or {}), **self._result}
        if "dev" in self._splits:
            dev_score = result["dev"]["metrics"][task.main_metric]
            result["ablations"] = compute_ablation_scores(self._backend, task, self._splits["dev"], dev_score)
        task = task.with_spec(max_length=plan.encoded_data.saved_max_length)
        if task.output_transform:
            rescale_outputs(self._backend.network, task.head, *task.output_transform)
        remove_states_head(self._backend.network)
        save_network(self._backend.network, plan.model_config, directory)
        if isinstance(head := dict(self._backend.network.heads).get(EMBEDDING_HEAD), EmbeddingHead):
            save_embedding_modules(head, task.spec, directory)
        elif task.spec.prompt:
            save_cross_encoder_prompt(task.spec, directory)
        # The manifest is shared with the model, so it omits the examples, which quote the user's text and paths.
        findings = [
            {key: finding[key] for key in ("kind", "split", "rows", "serious")}
            for finding in plan.encoded_data.findings
        ]
        manifest = Manifest(
            kind="model",
            **task.spec.model_dump(),
            length_limit=plan.base_model.length_limit,
            columns=plan.data.columns,
            tokenizer=save_model_tokenizer(
                task.tokenizer,
                plan.model_config,
                plan.base_model.length_limit,
                directory,
                is_bi_encoder=task.head == EMBEDDING_HEAD,
            ),
            has_published_teacher=task.is_third_party,
            linker=task.linker and task.linker.save(directory),
            settings=asdict(self._config),
            base_model=plan.base_model_name,
            data={f"{name}_rows": len(records) for name, records in self._splits.items()},
            result=result | {"findings": findings},
        )
        write_model_card(manifest, task.tokenizer, directory)
        return manifest

    def _iter_logits(self, encoded_records: list[EncodedRecord]) -> IndexedLogits:
        """Run one shard of the records on each process, and return the logits of all records on every process."""
        process_group = self._context.process_group
        if process_group.world_size == 1:
            return iter_record_logits(self._backend, encoded_records)
        indices, shard = range(len(encoded_records))[process_group.shard], encoded_records[process_group.shard]
        local_outputs = [(indices[index], logits) for index, logits in iter_record_logits(self._backend, shard)]
        return (output for outputs in process_group.all_gather(local_outputs) for output in outputs)

    def _summarize_split(self, split: str, report: MetricReport) -> dict[str, Any]:
        splits = self._plan.data.splits
        summary = {"rows": len(splits[split]), "metrics": report.metrics, **report.details}
        return summary | self._task.compute_reference_scores(splits["train"], splits[split])
