"""The llama.cpp process behind `LocalModel`: the only one that runs a model."""
