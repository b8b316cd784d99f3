"""Making a graph lean: shared subexpressions, and local rewrites."""
