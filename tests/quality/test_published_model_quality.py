"""Test scores after fine-tuning the lowest layer of a published multilingual MiniLM. See conftest.py for the method."""

from functools import partial

import pytest
from support.published_models import MINILM

from clozekit import ClozekitError
from clozekit.storage.hub import resolve_model_path


@pytest.fixture(scope="module")
def minilm(data_directory):
    try:
        resolve_model_path(MINILM)
    except ClozekitError as error:
        pytest.skip(f"cannot download {MINILM} from the Hugging Face Hub: {error}")
    return MINILM


@pytest.fixture
def finetune_minilm(minilm, finetune_and_evaluate):
    return partial(finetune_and_evaluate, model=minilm, layers=1)


@pytest.mark.slow
def test_japanese_similarity_correlation(finetune_minilm):
    files = "ja/jsts/test-v1.3.json", "ja/jsts/valid-v1.3.json"
    metrics = finetune_minilm("similarity", *files, test_row_count=500, siamese=True, epochs=1, limit=1200)
    assert metrics["pearson"] > 0.705  # 0.713 to 0.714; lr/10 0.684; untrained 0.680
    assert metrics["rmse"] < 1.05  # 1.00 to 1.02; lr/10 1.83; untrained 2.01


def test_korean_entity_f1(finetune_minilm):
    files = "ko/klue-ner/split/train.tsv.gz", "ko/klue-ner/split/dev.tsv"
    metrics = finetune_minilm("tag", *files, test_row_count=300, epochs=1, limit=1200)
    assert metrics["f1"] > 0.20  # 0.226 to 0.263; lr/10 0.004; untrained 0.004


@pytest.mark.slow
def test_spanish_part_of_speech_accuracy(finetune_minilm):
    files = "es/ud-gsd/es_gsd-ud-dev.conllu.gz", "es/ud-gsd/es_gsd-ud-test.conllu"
    metrics = finetune_minilm("tag", *files, test_row_count=150, epochs=1, limit=600)
    assert metrics["accuracy"] > 0.75  # 0.770 to 0.776; lr/10 0.411; untrained 0.054


@pytest.mark.slow
def test_japanese_part_of_speech_accuracy_and_segmentation(finetune_minilm):
    files = "ja/ud-gsd/ja_gsd-ud-test.conllu.gz", "ja/ud-gsd/ja_gsd-ud-dev.conllu.gz"
    metrics = finetune_minilm("tag", *files, test_row_count=150, epochs=2)
    assert metrics["accuracy"] > 0.82  # 0.840 to 0.848; lr/10 0.650; untrained 0.099
    assert metrics["raw_text_f1"] > 0.73  # 0.754 to 0.762; lr/10 0.584; untrained 0.064


@pytest.mark.slow
def test_japanese_question_answering_f1(finetune_minilm):
    files = "ja/jsquad/test-v1.3.json", "ja/jsquad/valid-v1.3.json"
    metrics = finetune_minilm("qa", *files, test_row_count=200, epochs=1, limit=500)
    assert metrics["f1"] > 0.25  # 0.273 to 0.291; lr/10 0.165; untrained 0.147
    assert metrics["exact_match"] > 0.06  # 0.090 to 0.115; lr/10 0; untrained 0
