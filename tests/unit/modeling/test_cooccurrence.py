"""Initial weights from corpus statistics, on a synthetic language whose word classes follow each other in a cycle."""

import numpy as np
import pytest
from sklearn.metrics.pairwise import cosine_similarity

from clozekit.modeling.architectures.presets import build_model_config
from clozekit.modeling.cooccurrence import add_corpus_weights, compute_corpus_weights
from clozekit.modeling.serialization.weights import build_network
from clozekit.schemas.option_groups import ArchitectureOptions

CLASS_COUNT, WORD_COUNT, VOCAB_SIZE = 10, 100, 110
CONFIG = build_model_config(ArchitectureOptions(size="tiny", width=16)).with_settings(
    vocab_size=VOCAB_SIZE, pad_token_id=WORD_COUNT
)
CORPUS_IDS = np.arange(20_000) % CLASS_COUNT + CLASS_COUNT * np.random.default_rng(0).integers(10, size=20_000)


def test_nearest_embedding_is_of_the_same_word_class():
    embeddings, _ = compute_corpus_weights(CORPUS_IDS, CONFIG.build_encoder_config(), seed=0)
    nearest_ids = (cosine_similarity(embeddings[:WORD_COUNT]) - np.eye(WORD_COUNT)).argmax(1)
    assert (nearest_ids % CLASS_COUNT == np.arange(WORD_COUNT) % CLASS_COUNT).all()
    assert not embeddings[WORD_COUNT:].any()


@pytest.mark.parametrize("corpus_ids", [[], [7], [7, 8], [7] * 50, [7, 8, 9] * 5])
@pytest.mark.parametrize("width", [16, 128])  # the second exceeds the vocabulary size
def test_degenerate_corpus_gives_finite_weights(corpus_ids, width):
    config = CONFIG.with_settings(hidden_size=width).build_encoder_config()
    embeddings, bias = compute_corpus_weights(np.array(corpus_ids, np.uint16), config, seed=0)
    assert embeddings.shape == (VOCAB_SIZE, width)
    assert np.isfinite(embeddings).all()
    assert bias[7] == bias.max()


@pytest.mark.parametrize("settings", [{}, {"tie_word_embeddings": False}, {"decoder_bias": False}])
def test_output_projection_starts_at_the_corpus_weights(settings):
    network = build_network(CONFIG.with_settings(**settings), "words", seed=0)
    weights = compute_corpus_weights(CORPUS_IDS, network.config, seed=0)
    add_corpus_weights(network, "words", weights)
    head = network.heads["words"]
    for matrix in (network.get_word_embeddings().weight, head.weight):
        assert matrix is None or np.abs(matrix.detach().numpy() - weights.embeddings).max() < 0.1
    assert (head.weight is None) != ("tie_word_embeddings" in settings)
    assert head.bias is None if "decoder_bias" in settings else head.bias.tolist() == weights.output_bias.tolist()
