# A schedule for one moment runs once, even if it is sent again afterwards.
loopl: 1
model: Launched.
steps:
  - set_clock: 2030-01-01T11:59:00+01:00
  - schedule: {text: Launch., schedule_id: launch, once: 2030-01-01T12:00:00+01:00}
  - schedule: {text: Launch., schedule_id: launch, once: 2030-01-01T12:00:00+01:00, at: 100}
  - get_schedules
expect:
  - Schedules: [{launch: "2030-01-01T11:00:00Z"}]
  - Finished: {outcome: answered, text: Launched., at: 60}
  - Schedules: {schedules: [{launch: "2030-01-01T11:00:00Z"}], at: 100}
  - Schedules: []
