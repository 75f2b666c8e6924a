# The queue is bounded.
loopl: 1
config: {limits: {max_queued_prompts: 1}}
model:
  - {say: Done., takes: 5, times: 2}
steps: [prompt: First, prompt: Second, prompt: Third]
expect:
  - ForceStop: {run: r3, reason: queue_full, at: 0}
  - Finished: {run: r1}
  - Finished: {run: r2}
