# The same id keeps its place in time, over a restart, a new interval and a move.
loopl: 1
model: {say: Done., times: 2}
steps:
  - schedule: {text: Old., schedule_id: check, every: 100}
  - restart: {at: 70}
  - schedule: {text: New., schedule_id: check, every: 100}
  - schedule: {text: Moved., schedule_id: check, every: 50, conversation: b, at: 120}
  - shutdown: {at: 190}
watch: [Schedules, MessageAdded]
expect:
  - Schedules: [{check: "1970-01-01T00:01:40Z"}]
  - Schedules: {schedules: [{check: "1970-01-01T00:01:40Z"}], at: 70}
  - MessageAdded: {user: New., run: "check@1970-01-01T00:01:40Z", at: 100}
  - MessageAdded: {assistant: Done., run: "check@1970-01-01T00:01:40Z"}
  - Finished: {outcome: answered, text: Done., run: "check@1970-01-01T00:01:40Z"}
  - Schedules: {schedules: [{check: "1970-01-01T00:02:30Z"}], at: 120}
  - MessageAdded: {user: Moved., run: "check@1970-01-01T00:02:30Z", at: 150, conversation: b}
  - MessageAdded: {assistant: Done., run: "check@1970-01-01T00:02:30Z", conversation: b}
  - Finished: {outcome: answered, text: Done., run: "check@1970-01-01T00:02:30Z", conversation: b}
