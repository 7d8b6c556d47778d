"""Checkpoints and live layers of other KAN libraries."""
