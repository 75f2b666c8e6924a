"""The formats in which model families write calls and reasoning."""
