# A schedule ticks until it is removed. Each tick is a prompt whose id names its time.
loopl: 1
model: {say: Fine., times: 2}
steps:
  - schedule: {text: Check., schedule_id: check, every: 60}
  - unschedule: {schedule_id: check, at: 150}
  - unschedule: check
  - get_schedules: {at: 1000}
expect:
  - Schedules: [{check: "1970-01-01T00:01:00Z"}]
  - Finished: {outcome: answered, text: Fine., run: "check@1970-01-01T00:01:00Z", at: 60}
  - Finished: {outcome: answered, text: Fine., run: "check@1970-01-01T00:02:00Z", at: 120}
  - Schedules: {schedules: [{check: "1970-01-01T00:03:00Z"}], at: 150}
  - Schedules: []
  - Schedules: {schedules: [], at: 1000}
