"""What a compiled step and its checkpoints store."""
