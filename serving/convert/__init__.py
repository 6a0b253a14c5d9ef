"""Checkpoints to servable model folders."""
