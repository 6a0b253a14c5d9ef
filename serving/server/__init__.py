"""The Triton model class, its config, its metrics and the launcher."""
