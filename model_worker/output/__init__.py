"""From the tokens that the model writes to text, reasoning and calls."""
