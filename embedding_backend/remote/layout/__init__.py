"""What a version is stored as in Valkey, and on which nodes."""
