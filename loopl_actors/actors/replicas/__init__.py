"""What a supervisor does besides when it shares its store: see docs/replicas.md."""
