# What a BeforeInvocation hook leaves is what the conversation holds.
loopl: 1
hooks:
  - {on: BeforeInvocationEvent, set: {messages: [user: My card is XXXX.]}}
model: [Noted.]
steps:
  - prompt: My card is 4242.
  - get_messages: {history: true}
expect:
  - ModelCalled: [{user: My card is XXXX.}]
  - Finished: answered
  - Messages: [{user: My card is XXXX.}, {assistant: Noted.}]
