"""The data that the parts of the loop exchange. Nothing here does any work."""
