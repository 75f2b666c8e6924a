"""Models that the loop can call."""
