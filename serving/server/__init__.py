"""The backend: what runs inside Triton, in one process for each model instance."""
