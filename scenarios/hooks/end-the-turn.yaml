# After the tools, a hook may end the run with an answer of its own, or halt it.
loopl: 1
tools: {hand_over: ok}
hooks:
  - {on: AfterToolsEvent, nth: 1, set: {end_turn: A colleague will call you.}}
  - {on: AfterToolsEvent, nth: 2, set: {end_turn: true}}
model:
  - {call: hand_over, times: 2}
steps: [prompt: Help., prompt: Help again.]
expect:
  - Finished: {outcome: answered, text: A colleague will call you.}
  - Finished: {outcome: halted, reason: hook}
