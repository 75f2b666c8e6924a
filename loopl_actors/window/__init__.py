"""Conversation managers, which choose the part of the history that the model sees."""
