# An interval goes on at its pace when the clock goes back, and cron repeats no tick.
loopl: 1
model: {say: Done., times: 3}
steps:
  - set_clock: 2030-01-01T06:59:00Z
  - schedule: {text: Report., schedule_id: daily, cron: 0 7 * * *}
  - schedule: {text: Poll., schedule_id: poll, every: 1000, conversation: b}
  - set_clock: {time: 2030-01-01T06:50:00Z, at: 1100}
  - get_schedules: {at: 2500}
  - shutdown
expect:
  - Schedules: [{daily: "2030-01-01T07:00:00Z"}]
  - Schedules: [{poll: "2030-01-01T07:15:40Z"}]
  - Finished: {outcome: answered, text: Done., run: "daily@2030-01-01T07:00:00Z", at: 60}
  - Finished: {outcome: answered, text: Done., run: "poll@2030-01-01T07:15:40Z", at: 1000, conversation: b}
  - Finished: {outcome: answered, text: Done., run: "poll@2030-01-01T07:06:40Z", at: 2100, conversation: b}
  - Schedules: {schedules: [{poll: "2030-01-01T07:23:20Z"}, {daily: "2030-01-02T07:00:00Z"}], at: 2500}
