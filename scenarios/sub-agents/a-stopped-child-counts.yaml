# A parent ends after its sub-agent, and counts what that had used when it was stopped or timed out.
loopl: 1
tools:
  hasty: {timeout: 5, agent: {tools: {wait: {takes: 100}}}}
  patient: {agent: {tools: {wait: {takes: 100}}}}
model:
  - call: [hasty: {task: Go.}, patient: {task: Go.}]
  - {call: wait, usage: {input_tokens: 10, output_tokens: 3}, times: 2}
steps:
  - prompt: Go.
  - stop: {at: 10}
expect:
  - Finished: {conversation: hasty/1, at: 5}
  - Finished: {conversation: patient/1, at: 10}
  - Finished: {conversation: default, tool_calls: 4, input_tokens: 20, output_tokens: 6}
