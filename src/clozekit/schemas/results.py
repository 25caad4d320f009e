"""The return types of the public functions. At run time they are plain dicts."""

from typing import Any, NotRequired, TypedDict

Label = str | int | float | bool  # a class is a number or a Boolean if all of the model's classes are


class Candidate(TypedDict, total=False):
    """One of the `top_k` best predictions: a class, a choice, a span, or a token for a mask."""

    score: float
    label: Label
    choice: str
    answer: str
    start: int | None
    end: int | None
    mask: int
    token: str
    text: str


class Entity(TypedDict):
    """A span of the input. `start` and `end` count code points, and `end` is exclusive."""

    start: int
    end: int
    label: str
    text: str
    score: NotRequired[float]


class Attribution(TypedDict):
    """A word of the input, and its contribution to the prediction. A negative `score` opposes the prediction."""

    start: int
    end: int
    text: str
    score: float


class Prediction(TypedDict, total=False):
    """The prediction for one row. The model's task selects the keys."""

    id: str | int
    score: float
    candidates: list[Candidate]
    label: Label | None
    choice: str
    labels: list[Label]
    scores: list[float]
    entities: list[Entity]
    tags: list[str]
    answer: str
    start: int | None
    end: int | None
    embedding: list[float]
    embedding2: list[float]
    is_next: bool
    truncated: bool
    attributions: list[Attribution]
    attributions2: list[Attribution]
    error: str
    line: int


class PredictResult(TypedDict):
    """The result of `predict` when it writes the predictions to `out`."""

    out: str
    rows: int


class ClassScores(TypedDict):
    """The scores of one class or entity type."""

    precision: float
    recall: float
    f1: float
    support: int


class CoveragePoint(TypedDict):
    """The fraction of rows that a classifier answers at one `min_score`, and its accuracy on them."""

    min_score: float
    coverage: float
    answered_accuracy: float


class SplitResult(TypedDict):
    """A model's scores on one split. `confusion` is indexed by gold label, then by predicted label."""

    rows: int
    metrics: dict[str, float]
    is_estimate: NotRequired[bool]  # the scores are out-of-fold scores of the linear head that training started from
    classes: NotRequired[dict[str, ClassScores]]
    confusion: NotRequired[dict[str, dict[str, int]]]
    coverage_curve: NotRequired[list[CoveragePoint]]
    majority_accuracy: NotRequired[float]
    min_score: NotRequired[float]
    metric: NotRequired[str]
    null_threshold: NotRequired[float | None]


class FindingCount(TypedDict):
    """The number of rows with one kind of data issue."""

    kind: str
    split: str | None
    rows: int
    serious: bool


class Finding(FindingCount):
    """A problem in the data or the tokenizer, with examples."""

    share: float
    message: str
    examples: list[str]
    remedy: str


class CheckResult(TypedDict):
    """The size of each split, the sequence length that the data needs, and its problems."""

    train_rows: int
    dev_rows: NotRequired[int]
    test_rows: NotRequired[int]
    max_length: int
    findings: list[Finding]
    label_errors: NotRequired[str]  # the path of the CSV file
    likely_label_errors: NotRequired[int]  # its rows with a score of 0.5 or more


class TokenizerScores(TypedDict):
    """A tokenizer's statistics on a sample of the corpus."""

    vocab_size: int
    tokens_per_character: float
    unknown_rate: float
    whole_words: float
    sample: list[str]


class TokenizerResult(TypedDict):
    """The statistics of each tokenizer by name. The other keys describe the trained one, if there is one."""

    words_by: str
    tokenizers: dict[str, TokenizerScores]
    out: NotRequired[str]
    algorithm: NotRequired[str]
    segmenter: NotRequired[str]
    vocab_size: NotRequired[int]


class PrepareResult(TypedDict):
    """The size of the prepared corpus, and the counts of removed blank lines and control characters."""

    out: str
    script: NotRequired[str]
    documents: int
    lines: int
    sentences: int
    words: int
    tokens: int
    unknown_tokens: int
    entities: NotRequired[int]
    cleaned: dict[str, int]


class PretrainResult(TypedDict):
    """The final scores of a pretraining run."""

    out: str
    steps: int
    copied_tokens: NotRequired[int]  # these three keys require a vocabulary transfer
    initialized_tokens: NotRequired[int]
    token_count_ratio: NotRequired[float]
    dev: SplitResult
    flags: list[str]


class AblationScores(TypedDict):
    """The main metric on up to 2,000 dev rows, in clozekit and without each feature that other runtimes lack."""

    rows: int
    score: float
    without_windows: NotRequired[float]
    without_exact_spans: NotRequired[float]


class FoldScores(TypedDict):
    """The main metric of each fold, their mean, and its 95% confidence interval."""

    metric: str
    mean: float
    low: float
    high: float
    scores: list[float]
    flags: list[str]


class FinetuneResult(TypedDict):
    """The scores of the saved weights, which are those of `best_step`. `out_of_fold` pools the folds' predictions."""

    out: str
    steps: int
    best_step: int
    flags: list[str]
    dev: NotRequired[SplitResult]
    folds: NotRequired[FoldScores]
    out_of_fold: NotRequired[SplitResult]
    test: NotRequired[SplitResult]
    ablations: NotRequired[AblationScores]
    findings: list[FindingCount]


class ModelSummary(TypedDict):
    """A model's main metric, its throughput in torch from text to prediction, and the size of its files."""

    score: float
    rows_per_second: float
    bytes: int
    layers: int


class TeacherComparison(TypedDict):
    """Both models on the same rows. `difference` is the student's score minus the teacher's, with a 95% interval."""

    metric: str
    split: str
    rows: int
    teacher: ModelSummary
    student: ModelSummary
    difference: float
    low: float
    high: float
    speedup: float


class DistillResult(FinetuneResult):
    """The student's scores, and its comparison with the teacher on the test split, or else on dev."""

    comparison: TeacherComparison


class ModelScores(TypedDict):
    """One model's score for each seed, their mean, and its 95% confidence interval."""

    mean: float
    low: float
    high: float
    scores: list[float]
    tied_with_best: bool
    settings: dict[str, Any]
    notes: list[str]


class Leaderboard(TypedDict):
    """Models that were scored on the same rows, best first. `failed` has the error of each model without a score."""

    metric: str
    split: str
    rows: int
    basis: str
    verdict: str
    models: dict[str, ModelScores]
    failed: dict[str, str]


class SweepResult(Leaderboard):
    """A sweep's leaderboard, and the paths of its best model and its report."""

    out: str
    trials: int
    best_on_dev: str
    best: str
    report: str


class CompareResult(TypedDict):
    """The path of the report, and a leaderboard for each set of scored rows."""

    out: str
    tasks: dict[str, Leaderboard]


class RunResult(TypedDict):
    """The result of each step by name. A dry run has `recipe`, and a key `step NAME` for each step, instead."""

    out: str
    steps: NotRequired[dict[str, Any]]
    recipe: NotRequired[str]


class ExportResult(TypedDict):
    """The export's agreement, logit error and speedup relative to the original model."""

    out: str
    checked_on: str
    agreement: float
    output_error: float
    speed_up: float
    against: str
    original_vocab_size: NotRequired[int]  # this key and the following ones require `prune_vocabulary`
    pruned_vocab_size: NotRequired[int]
    retokenized_rows: NotRequired[int]  # the checked rows whose tokens differ from the original's
    original_bytes: NotRequired[int]
    export_bytes: NotRequired[int]


class MineResult(TypedDict):
    """The counts of the rows that were read and the pairs that were written."""

    out: str
    rows: int
    rows_left_out: int
    texts: int
    pairs: int
    labelled_pairs: int


class ConvertResult(TypedDict):
    """The converted model's settings."""

    out: str
    architecture: str
    vocab_size: int
    segmenter: str
    max_length: int
