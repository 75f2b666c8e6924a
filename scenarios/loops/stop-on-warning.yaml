# A caller that wants the warning to end the run stops it when the warning comes.
loopl: 1
tools:
  ls: {takes: 1}
model:
  - {call: ls, times: 3}
steps:
  - prompt: Go.
  - stop: {on: LoopWarning}
expect:
  - LoopWarning: {at: 2}
  - Finished: {outcome: halted, reason: cancelled, at: 2}
