# A hook may put another reply in place of the model's.
loopl: 1
hooks:
  - {on: AfterModelCallEvent, set: {stop_response: {assistant: I cannot say.}}}
model: [The code is 1234.]
steps:
  - prompt: What is the code?
expect:
  - Finished: {text: I cannot say., messages: [..., {assistant: I cannot say.}]}
