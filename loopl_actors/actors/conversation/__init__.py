"""The conversations. `router` gives each its commands, and `runner` carries them out."""
