"""Live updates, from the publisher's side: making deltas, and folding them into a version."""
