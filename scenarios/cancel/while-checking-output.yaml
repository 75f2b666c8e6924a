# A stop that comes while an answer is being checked gives no output.
loopl: 1
model: ['{"celsius": 21}']
steps:
  - prompt: {text: "How warm is it?", output: {type: object}}
  - stop: {on: {State: CheckingOutput}}
expect:
  - Finished: {outcome: halted, reason: cancelled, output: null}
