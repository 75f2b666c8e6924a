"""The checks behind docs/guarantees.md. `make test` runs them small, `make soak` at full size."""
