"""The ModelActor, and the window reductions that it runs."""
