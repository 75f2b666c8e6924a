"""One conversation while it is in memory. `runner` is the place to start reading."""
