"""Made-up inputs, for a model that comes with no data."""
