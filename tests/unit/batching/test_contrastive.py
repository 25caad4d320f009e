import numpy as np
from support.samples import generate_examples

from clozekit.batching.contrastive import MAX_SHARED_QUERIES, ContrastiveDataset, TrainingPair

TEXTS = generate_examples([3] * 400, "classes", 2, 50)


def test_known_positives_and_duplicates_are_no_negatives():
    pairs = [TrainingPair(10, 0, [1, 2]), TrainingPair(10, 1), TrainingPair(11, 0), TrainingPair(2, 3)]
    step = ContrastiveDataset(TEXTS, pairs, {}).build_step(np.arange(4), epoch=0)
    passages = [next(index for index, text in enumerate(TEXTS) if text is row) for row in step.texts.examples]
    assert passages[: step.passage_count] == [0, 1, 3, 2]
    assert [passages[index] for index in step.queries] == [10, 10, 11, 2]
    assert [passages[index] for index in step.targets] == [0, 1, 0, 3]
    assert [[passages[index] for index in row] for row in step.excluded] == [[1], [0], [], [2]]


def test_successive_epochs_use_all_negatives():
    dataset = ContrastiveDataset(TEXTS, [TrainingPair(0, 1, range(2, 12))], {})
    steps = [dataset.build_step(np.arange(1), epoch) for epoch in range(3)]
    assert [step.passage_count for step in steps] == [5, 5, 5]
    assert {id(text) for step in steps for text in step.texts.examples} == set(map(id, TEXTS[:12]))


def test_an_epoch_visits_each_pair_once_beside_its_passage_and_neighbors():
    passages = np.array([*np.arange(40).repeat(3), *[40] * 5 * MAX_SHARED_QUERIES])
    pairs = [TrainingPair(100 + index, passage) for index, passage in enumerate(passages.tolist())]
    dataset = ContrastiveDataset(TEXTS, pairs, {passage: [passage ^ 1] for passage in range(40)})
    order = dataset.compute_order(seed=0, epoch=0, batch_size=32)
    assert sorted(order) == list(range(len(pairs)))
    assert all(np.ptp(np.flatnonzero(passages[order] // 2 == group)) == 5 for group in range(20))
    assert np.ptp(np.flatnonzero(passages[order] == 40)) > 5 * MAX_SHARED_QUERIES
    assert order.tolist() == dataset.compute_order(0, 0, 32).tolist() != dataset.compute_order(0, 1, 32).tolist()


def test_a_small_batch_has_several_passages():
    pairs = [TrainingPair(100 + index, index // 8) for index in range(160)]
    order = ContrastiveDataset(TEXTS, pairs, {}).compute_order(0, 0, batch_size=8)
    assert min(len(set(batch // 8)) for batch in order.reshape(-1, 8)) > 1
