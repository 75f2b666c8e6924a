"""The commands that go to a running daemon, through `Agent.connect`."""
