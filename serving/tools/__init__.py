"""What the offline commands compute: cache and store sizes, and the scores of a log."""
