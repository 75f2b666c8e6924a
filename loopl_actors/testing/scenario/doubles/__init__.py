"""The model, tools and hooks that follow a scenario's script."""
