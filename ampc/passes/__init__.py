"""The pass manager, and one thin, named pass per file."""
