"""Scales the constants of distillation down to the tiny models of the tests."""

from clozekit.pipelines.distillation import student_shape, transfer_set


def use_small_distillation(monkeypatch):
    monkeypatch.setattr(student_shape, "_OVERHEAD", 0)  # exceeds the entire cost of a tiny encoder
    monkeypatch.setattr(transfer_set, "_TARGET_TOKEN_COUNT", 5000)
