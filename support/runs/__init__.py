"""Keeping a training run: its settings, checkpoints and logs."""
