# Stopping the parent stops the child, and each has its terminal event.
loopl: 1
tools:
  research:
    agent: {tools: {search: {takes: 60, async: true}}}
model:
  - call: {research: {task: Find it.}}
  - call: search
steps:
  - prompt: Go.
  - stop: {at: 5}
expect:
  - Finished: {conversation: research/1, reason: cancelled, at: 5}
  - Finished: {conversation: default, reason: cancelled, at: 5}
