"""What the server's processes and their clients agree on: tensors, settings, keys and status."""
