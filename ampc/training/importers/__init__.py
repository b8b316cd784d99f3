"""Taking over what a model came with: its loss, backward pass, update or checkpoint."""
