"""Asks Dynamo which parts of a call torch.compile would get."""
