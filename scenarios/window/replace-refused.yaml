# A window with an orphaned call or result is refused, and so is any while a run is under way.
loopl: 1
model:
  - {say: Hello., takes: 5}
steps:
  - replace_messages: [user: Go., call: read]
  - replace_messages: [user: Go., results: [contents]]
  - prompt: Hi
  - replace_messages: [user: Something else.]
expect:
  - Refused: {command: ReplaceMessages, error: ...have no results...}
  - Refused: {command: ReplaceMessages, error: ...together...}
  - Refused: {command: ReplaceMessages, error: ...Stop...}
  - Finished: {messages: [{user: Hi}, {assistant: Hello.}]}
