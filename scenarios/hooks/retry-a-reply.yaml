# A hook may discard a reply and have the model asked again.
loopl: 1
hooks:
  - {on: AfterModelCallEvent, nth: 1, set: {retry: true}}
model: [Dunno., It is 4.]
steps:
  - prompt: Hi
expect:
  - Text: Dunno.
  - Discarded
  - Text: It is 4.
  - Finished: {messages: [{user: Hi}, {assistant: It is 4.}]}
