"""Checking the JSON that a model writes against a Python type or a JSON Schema."""
