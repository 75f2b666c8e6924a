# After a restart, schedules wait for a Resume that names no conversation.
loopl: 1
model: {say: Done., times: 2}
steps:
  - schedule: {text: Check., schedule_id: check, every: 60}
  - restart
  - resume: default
  - get_status: {at: 200}
  - resume
  - get_status
  - shutdown: {at: 250}
expect:
  - Status: {dormant: 1}
  - Finished: {run: "check@1970-01-01T00:03:00Z", at: 200}
  - Status: {dormant: 0}
  - Finished: {run: "check@1970-01-01T00:04:00Z", at: 240}
