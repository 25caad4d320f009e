"""Estimates which labels are wrong, for `check --label-errors`."""
