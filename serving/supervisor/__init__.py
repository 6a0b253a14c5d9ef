"""The process that runs Triton, keeps it in step with the repository and restarts it."""
