"""The key-value cache: prefixes that are shared, and snapshots that are saved."""
