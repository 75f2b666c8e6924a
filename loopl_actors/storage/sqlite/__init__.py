"""The default store: one SQLite file, one writing process, any number of readers."""
