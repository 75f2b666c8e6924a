"""Requests in, batches through llama.cpp, events out."""
