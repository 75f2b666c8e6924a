# A drain refuses new prompts, lets runs finish while it lasts, and suspends the rest.
loopl: 1
model:
  - {say: In time., takes: 3}
  - {say: Too slow., takes: 60}
steps:
  - prompt: {text: Hi, conversation: quick}
  - prompt: {text: Hi, conversation: slow}
  - shutdown: 10
  - prompt: {text: Hi, conversation: late}
  - get_status
expect:
  - ForceStop: {conversation: late, reason: shutdown, at: 0}
  - Status: {accepting: false, running: 2}
  - Finished: {conversation: quick, outcome: answered, at: 3}
  - Finished: {conversation: slow, outcome: halted, reason: shutdown, at: 10}
  - Done: {command: Shutdown, at: 10}
