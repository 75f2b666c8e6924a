# The machine sleeps through three mornings. One schedule catches up once, the other skips.
loopl: 1
model: {say: Done., times: 3}
steps:
  - schedule: {text: Report., schedule_id: once, cron: 0 7 * * *}
  - schedule: {text: Wake up!, schedule_id: skip, cron: 0 7 * * *, missed: skip, conversation: b}
  - set_clock: 1970-01-03T12:00:00Z
  - get_schedules
  - shutdown: {at: 86400}
expect:
  - Schedules: [{once: "1970-01-01T07:00:00Z"}]
  - Schedules: [{skip: "1970-01-01T07:00:00Z"}]
  - Finished: {outcome: answered, text: Done., run: "once@1970-01-01T07:00:00Z"}
  - Schedules: [{once: "1970-01-04T07:00:00Z"}, {skip: "1970-01-04T07:00:00Z"}]
  - Finished: {outcome: answered, text: Done., run: "once@1970-01-04T07:00:00Z", at: 68400}
  - Finished: {outcome: answered, text: Done., run: "skip@1970-01-04T07:00:00Z", conversation: b}
