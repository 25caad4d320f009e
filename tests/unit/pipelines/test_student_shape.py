from dataclasses import replace

import pytest

from clozekit import ClozekitError
from clozekit.modeling.config import EncoderConfig
from clozekit.pipelines.distillation.student_shape import Workload, select_student_shape

MINILM = EncoderConfig(250_037, 12, 384, 12, 1536, "gelu", 1e-12, 0.02, 0, 512)
BASE = replace(MINILM, hidden_size=768, intermediate_size=3072)


def count_layer_weights(config):
    return config.num_layers * config.hidden_size * (4 * config.hidden_size + 2 * config.intermediate_size)


@pytest.mark.parametrize("teacher", [MINILM, BASE, replace(BASE, num_layers=6)])
@pytest.mark.parametrize("speedup", [1, 2, 5, 10])
def test_student_has_between_a_third_and_all_of_its_share_of_the_weights(teacher, speedup):
    student = select_student_shape(teacher, Workload(30, trims_last_layer=False), speedup, keeps_width=False)
    assert speedup * 0.95 <= count_layer_weights(teacher) / count_layer_weights(student) < speedup * 3
    assert student.head_dim == teacher.head_dim


def test_student_for_pairs_keeps_half_of_the_layers():
    student = select_student_shape(MINILM, Workload(35, trims_last_layer=True, has_pairs=True), 5, keeps_width=False)
    assert student.num_layers == 6
    assert 192 <= student.hidden_size < 384


def test_embedding_model_keeps_its_width():
    workload = Workload(30, trims_last_layer=False)
    assert select_student_shape(MINILM, workload, 10, keeps_width=False).hidden_size < 384
    assert select_student_shape(MINILM, workload, 10, keeps_width=True).hidden_size == 384


def test_unreachable_speedup_names_a_reachable_one():
    workload = Workload(30, trims_last_layer=False)
    with pytest.raises(ClozekitError, match="--speedup 100 is out of reach") as error:
        select_student_shape(MINILM, workload, 100, keeps_width=False)
    max_speedup = float(str(error.value).partition("about ")[2].split()[0])
    assert select_student_shape(MINILM, workload, max_speedup, keeps_width=False).num_layers == 1
