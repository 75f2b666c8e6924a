# A conversation with a schedule is never idle. Forget erases its schedules.
loopl: 1
steps:
  - schedule: {text: Check., schedule_id: check, every: 60}
  - restart
  - list_conversations: {idle_for: 10, at: 30}
  - forget
  - get_status
  - resume
  - get_schedules: {at: 1000}
expect:
  - Schedules: [check: "1970-01-01T00:01:00Z"]
  - Conversations: []
  - Status: {dormant: 0}
  - Schedules: []
