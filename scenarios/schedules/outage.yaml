# The next tick wakes one that was suspended for want of a model.
loopl: 1
model: [raise: ModelUnavailableError, Late., On time.]
steps:
  - schedule: {text: Check., schedule_id: check, every: 60}
  - shutdown: {at: 200}
expect:
  - Schedules: [{check: "1970-01-01T00:01:00Z"}]
  - ForceStop: {outcome: failed, reason: model_error, text: "", run: "check@1970-01-01T00:01:00Z", at: 60}
  - Finished: {outcome: answered, text: Late., run: "check@1970-01-01T00:01:00Z", at: 120}
  - Finished: {outcome: answered, text: On time., run: "check@1970-01-01T00:03:00Z", at: 180}
