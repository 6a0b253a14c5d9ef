"""What every other package may use: errors, array types, file writes and the machine's limits."""
