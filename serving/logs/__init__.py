"""Readers of click logs, and of the other tables of text that users save."""
