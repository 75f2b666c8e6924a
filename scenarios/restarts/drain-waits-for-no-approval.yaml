# A drain ends when all that is left waits for a person, or for a retry that comes too late.
loopl: 1
config: {retry: {initial_delay: 60}}
tools:
  clerk: {agent: {tools: {pay: {needs_approval: true}}}}
model:
  - call: {clerk: {task: Pay.}}
  - call: pay
  - raise: ModelThrottledError
  - {say: In time., takes: 2}
steps:
  - prompt: {text: Pay., conversation: asking}
  - prompt: {text: Hi, conversation: throttled}
  - prompt: {text: Hi, conversation: quick}
  - shutdown: 8
expect:
  - Finished: {conversation: quick, outcome: answered, at: 2}
  - Finished: {conversation: asking, reason: shutdown, at: 2}
  - Finished: {conversation: clerk/1, reason: shutdown}
  - Finished: {conversation: throttled, reason: shutdown}
  - Done: {command: Shutdown, at: 2}
