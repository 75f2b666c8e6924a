# A tick that a crash cut off is resumed, and neither it nor its tool runs again.
loopl: 1
tools: {send: {takes: 5}}
model: [call: send, Perhaps sent.]
steps:
  - schedule: {text: Send it., schedule_id: send, every: 60}
  - crash: {on: ToolRan}
  - restart
  - resume
  - shutdown: {at: 100}
watch: [Accepted, ToolRan]
expect:
  - Schedules: [{send: "1970-01-01T00:01:00Z"}]
  - Accepted: {run: "send@1970-01-01T00:01:00Z", at: 60}
  - ToolStarted: {name: send, input: {}}
  - ToolRan: send
  - Runs: [{"send@1970-01-01T00:01:00Z": suspended}]
  - Accepted: "send@1970-01-01T00:01:00Z"
  - ToolFinished: {name: send, status: error, result: "The process ended during this call, so it may or may not have run."}
  - Finished: {outcome: answered, text: Perhaps sent.}
