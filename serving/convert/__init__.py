"""The converter, which turns checkpoints, tables and torch modules into servable versions."""
