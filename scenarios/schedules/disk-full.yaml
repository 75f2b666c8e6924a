# A tick that cannot be stored stays due, and is tried again.
loopl: 1
model: Done.
steps:
  - schedule: {text: Remind me., schedule_id: remind, once: 10}
  - disk: full
  - disk: {state: free, at: 12}
  - get_schedules: {at: 30}
expect:
  - Schedules: [{remind: "1970-01-01T00:00:10Z"}]
  - ForceStop: {outcome: failed, reason: store_error, text: "", at: 10}
  - Finished: {outcome: answered, text: Done., at: 15}
  - Schedules: {schedules: [], at: 30}
