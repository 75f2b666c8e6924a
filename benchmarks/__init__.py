"""Speed and accuracy beside other stacks: `python -m benchmarks --help`."""
