"""A dry run: a card that seems to be there, on which tensors have shapes and nothing is computed."""
