# A tick is skipped while the last one still runs, but waits behind anyone else's prompt.
loopl: 1
model: [{say: Yours., takes: 70}, {say: Slow., takes: 100}, Quick.]
steps:
  - schedule: {text: Check., schedule_id: check, every: 60}
  - prompt: Hello.
  - shutdown: {at: 200}
expect:
  - Schedules: [{check: "1970-01-01T00:01:00Z"}]
  - Finished: {outcome: answered, text: Yours., run: r1, at: 70}
  - Finished: {outcome: answered, text: Slow., run: "check@1970-01-01T00:01:00Z", at: 170}
  - Finished: {outcome: answered, text: Quick., run: "check@1970-01-01T00:03:00Z", at: 180}
