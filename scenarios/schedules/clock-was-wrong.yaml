# A clock that was years ahead is corrected while the daemon is down.
loopl: 1
model: Done.
steps:
  - set_clock: 2040-01-01T00:00:00Z
  - schedule: {text: Report., schedule_id: daily, cron: 0 7 * * *}
  - shutdown
  - set_clock: 2030-01-01T06:59:00Z
  - restart
  - resume
  - shutdown: {at: 100}
expect:
  - Schedules: [{daily: "2040-01-01T07:00:00Z"}]
  - Runs: []
  - Finished: {outcome: answered, text: Done., at: 60}
