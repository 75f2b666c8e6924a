"""Scenario files: reading them, playing them on the real actors and checking their traces."""
