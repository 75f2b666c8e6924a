"""Saving a real run as a scenario file."""
