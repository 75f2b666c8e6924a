"""Speculative decoding: draft tokens that one batch checks together."""
