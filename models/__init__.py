"""Sample models, the demo and the corpus builder. They are not part of the installed package."""
