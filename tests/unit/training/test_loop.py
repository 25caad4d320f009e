import pytest
import torch
from support.parity import assert_close, compute_reference_logits
from support.samples import AUTO_CLASSES, generate_entity_rows, generate_examples, save_random_model
from support.training import EXAMPLES, build_config, load_backend, train_network

import clozekit
from clozekit import ClozekitError
from clozekit.batching.batch import InMemoryDataset
from clozekit.modeling.architectures.configs import ModelConfig
from clozekit.modeling.serialization.saving import save_network
from clozekit.schemas.events import EvaluationEvent, ProgressEvent
from clozekit.training.config import TrainingPosition
from clozekit.training.loop import Trainer
from clozekit.training.optimizer import Optimizer


@pytest.mark.parametrize("head", ["words", "classes"])
def test_steps_match_transformers_with_torch_adamw(model_type, head, tokenizer_directory, tmp_path):
    initial_directory = save_random_model(model_type, head, tokenizer_directory, tmp_path / "initial")
    examples = generate_examples([9, 30, 14, 21], head, 3, 50)
    backend = load_backend(initial_directory, head)
    if head == "classes":
        backend.network.set_trainable_token_ids(InMemoryDataset(examples).get_unique_token_ids())
    train_network(backend, examples)
    save_network(backend.network, ModelConfig.from_directory(initial_directory), tmp_path)

    reference = AUTO_CLASSES[head].from_pretrained(initial_directory).eval()
    word_embeddings = reference.get_input_embeddings().weight
    decayed, undecayed = [], []
    for parameter in reference.parameters():
        (decayed if parameter.ndim > 1 and parameter is not word_embeddings else undecayed).append(parameter)
    groups = [{"params": decayed, "weight_decay": 0.1}, {"params": undecayed, "weight_decay": 0.0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-4)
    targets = torch.cat([torch.from_numpy(example.head_inputs[head].targets) for example in examples])
    for learning_rate in (0.005, 0.01, 0.01, 0.005):
        for group in optimizer.param_groups:
            group["lr"] = learning_rate
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(compute_reference_logits(reference, examples, head), targets).backward()
        assert torch.nn.utils.clip_grad_norm_(reference.parameters(), 0.5) > 0
        optimizer.step()
    actual = AUTO_CLASSES[head].from_pretrained(tmp_path).state_dict()
    for name, expected in reference.state_dict().items():
        assert_close(actual[name], expected, name)


@pytest.mark.parametrize("micro_batch_size", [1, 2, 3])
def test_gradient_accumulation_preserves_loss_and_weights(transformers_model, micro_batch_size):
    examples = generate_examples([9, 40, 14, 21], "words", 50, 50)
    expected_loss, expected = train_network(load_backend(transformers_model, "words"), examples)
    loss, actual = train_network(load_backend(transformers_model, "words"), examples, micro_batch_size=micro_batch_size)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name in expected:
        assert_close(actual[name], expected[name], name)


def test_training_only_used_embedding_rows_equals_training_all(bert_directory):
    backend = load_backend(bert_directory, "classes")
    backend.network.set_trainable_token_ids(InMemoryDataset(EXAMPLES).get_unique_token_ids())
    _, expected = train_network(load_backend(bert_directory, "classes"), EXAMPLES, batch_size=2, steps=9)
    _, actual = train_network(backend, EXAMPLES, batch_size=2, steps=9)
    for name in expected:
        assert_close(actual[name], expected[name], name, tolerance=1e-5)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_seed_determines_weights(bert_directory, precision):
    def train_head_weight(seed):
        backend = load_backend(bert_directory, "classes", 0.1, precision)
        return train_network(backend, EXAMPLES, seed=seed)[1]["heads.classes.weight"]

    weight, same_seed_weight, other_seed_weight = map(train_head_weight, (0, 0, 1))
    assert torch.equal(weight, same_seed_weight)
    assert not torch.equal(weight, other_seed_weight)


def test_training_ends_with_best_weights(bert_directory):
    backend, scores, logit_history = load_backend(bert_directory, "classes"), iter([1, 3, 3, 2]), []
    dataset = InMemoryDataset(EXAMPLES)
    backend.network.set_trainable_token_ids(dataset.get_unique_token_ids())

    def evaluate_model():
        logit_history.append(backend.compute_logits(EXAMPLES[0])["classes"])
        return {"score": next(scores)}, {}

    events = list(Trainer(backend, dataset, build_config(steps=7), evaluate_model, lambda metrics: (metrics["score"],)))
    evaluations = [(event.step, event.is_best) for event in events if isinstance(event, EvaluationEvent)]
    assert evaluations == [(2, True), (4, True), (6, True), (7, False)]
    final_logits = backend.compute_logits(EXAMPLES[0])["classes"]
    assert [(final_logits == logits).all() for logits in logit_history] == [False, False, True, False]


def test_divergence_raises_error(bert_directory):
    with pytest.raises(ClozekitError, match="diverged"):
        train_network(load_backend(bert_directory, "classes"), EXAMPLES, lr=1e30)


@pytest.mark.parametrize("micro_batch_size", [None, 3])
def test_out_of_memory_retries_with_smaller_micro_batches(bert_directory, micro_batch_size):
    examples = generate_examples([9, 30, 14, 21], "classes", 3, 50)

    def train_with_token_limit(max_tokens):
        backend = load_backend(bert_directory, "classes")

        def check_token_limit(gradient):
            """Fail at the end of the backward pass, when the layers have already accumulated gradients."""
            if len(gradient) > max_tokens:
                raise torch.OutOfMemoryError

        def register_check(module, inputs, output):
            output.register_hook(check_token_limit)

        backend.network.encoder.embeddings.register_forward_hook(register_check)
        return train_network(backend, examples, micro_batch_size=micro_batch_size)

    (loss, actual), (expected_loss, expected) = train_with_token_limit(31), train_with_token_limit(1000)
    assert loss == pytest.approx(expected_loss, rel=1e-5)
    for name in expected:
        assert_close(actual[name], expected[name], name)
    with pytest.raises(torch.OutOfMemoryError):
        train_with_token_limit(29)


def test_fp16_overflow_skips_step_and_halves_loss_scale(bert_directory):
    backend = load_backend(bert_directory, "classes", precision="fp16")
    optimizer = Optimizer(backend.network, build_config(), backend.device_context)
    weight, initial_scale = optimizer.parameters[-1], optimizer.loss_scale.item()
    initial_weight = weight.detach().clone()
    weight.grad = torch.full_like(weight, torch.inf)
    assert optimizer.step(0.1) == 1
    assert torch.equal(weight, initial_weight)
    assert optimizer.loss_scale == initial_scale / 2


def test_learning_rate_is_constant_between_warmup_and_decay():
    config = build_config(steps=10, lr=1.0, decay_share=0.5)
    learning_rates = [config.get_learning_rate(TrainingPosition(step)) for step in range(10)]
    assert learning_rates == pytest.approx([0.5, *[1] * 6, 0.75, 0.5, 0.25])


def test_batch_size_ramp_consumes_each_epoch_exactly(bert_directory):
    backend, dataset = load_backend(bert_directory, "classes"), InMemoryDataset(EXAMPLES * 5)
    config = build_config(steps=None, examples=80, first_batch_size=2, batch_size=16, warmup_steps=0, warmup_share=0.1)
    events = list(Trainer(backend, dataset, config, lambda: ({}, {})))
    assert sum(event.token_count for event in events if isinstance(event, ProgressEvent)) == 10 * sum(
        map(len, EXAMPLES)
    )
    assert [(event.step, event.epoch) for event in events if isinstance(event, EvaluationEvent)] == [(10, 1), (14, 2)]


def test_short_run_trains_character_head(pretrained_directory, tmp_path):
    """At the default learning rate of a wide encoder, the head still learns the span 東京 inside a token."""
    rows = generate_entity_rows(400)
    clozekit.finetune("tag", model=pretrained_directory, train=rows, out=tmp_path / "tags", steps=80, exact_spans=False)
    clozekit.finetune("tag", model=tmp_path / "tags", train=rows, out=tmp_path / "exact", steps=80, lr=5e-5)
    assert clozekit.load(tmp_path / "exact").predict("el 東京大学 de hoy")["entities"][0]["text"] == "東京"
