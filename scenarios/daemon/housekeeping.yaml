# A daemon lists idle conversations and forgets them. One that is running cannot be forgotten.
loopl: 1
model:
  - Hello.
  - {say: Hello., takes: 50}
steps:
  - prompt: {text: Hi, conversation: old}
  - prompt: {text: Hi, conversation: new, at: 1000}
  - get_status
  - list_conversations
  - list_conversations: 600
  - forget: new
  - forget: old
  - get_messages: {conversation: old, history: true}
  - get_runs
expect:
  - Finished: {conversation: old}
  - Status: {accepting: true, running: 1, queued: 0, states: {CallingModel: 1}}
  - Conversations: [new, old]
  - Conversations: [old]
  - Refused: {command: Forget, error: ...is running...}
  - Done: Forget
  - Messages: []
  - Runs: [r2: running]
  - Finished: {conversation: new}
