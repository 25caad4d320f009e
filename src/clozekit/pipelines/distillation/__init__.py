"""Trains a small student on the outputs of a task model."""
