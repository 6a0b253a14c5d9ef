"""From a request's tensors to its scores, with no server: the engine and the dense executors."""
