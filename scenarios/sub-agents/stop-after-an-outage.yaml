# A stop ends a family whose sub-agent is suspended while the parent still has a call under way.
loopl: 1
tools:
  clerk: {agent: {}}
  look: {takes: 50}
model:
  - call: [clerk: {task: Go.}, look]
  - raise: ModelUnavailableError
steps:
  - prompt: Go.
  - stop: {at: 5}
  - get_runs
expect:
  - ForceStop: {conversation: clerk/1, at: 0}
  - Finished: {conversation: clerk/1, reason: cancelled}
  - Finished: {conversation: default, reason: cancelled, at: 5}
  - Runs: [r1: halted, r2: halted]
