"""The `loopl` command."""
