"""Finding and reading checkpoints, and what each component takes and gives."""
