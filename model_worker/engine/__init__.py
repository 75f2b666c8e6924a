"""Scheduling, evaluating and sampling: continuous batching over one llama.cpp context."""
