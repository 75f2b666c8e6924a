# A tick that finds the queue full stays due, and is tried again.
loopl: 1
config: {limits: {max_queued_prompts: 1}}
model: [{say: One., takes: 12}, Two., Three.]
steps:
  - schedule: {text: Remind me., schedule_id: remind, once: 10}
  - prompt: First.
  - prompt: Second.
expect:
  - Schedules: [{remind: "1970-01-01T00:00:10Z"}]
  - Finished: {outcome: answered, text: One., run: r1, at: 12}
  - Finished: {outcome: answered, text: Two., run: r2}
  - Finished: {outcome: answered, text: Three., run: "remind@1970-01-01T00:00:10Z", at: 15}
