# When a hook changes a reply, those who follow the deltas are told to show the new text instead.
loopl: 1
hooks:
  - {on: AfterModelCallEvent, set: {stop_response: {assistant: It is XXXX.}}}
model: [It is 4242.]
steps:
  - prompt: What is my card?
expect:
  - Text: It is 4242.
  - Discarded
  - Text: It is XXXX.
  - Finished: {text: It is XXXX.}
