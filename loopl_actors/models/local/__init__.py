"""A llama.cpp model in a process of its own."""
