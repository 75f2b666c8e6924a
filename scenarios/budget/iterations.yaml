# The budget is checked once the results are appended, so the history stays whole and can continue.
loopl: 1
config: {budget: {max_iterations: 2}}
tools: {step: ok}
model:
  - call: {step: {n: 1}}
  - call: {step: {n: 2}}
  - Done.
steps:
  - prompt: Go.
  - prompt:
expect:
  - Finished:
      outcome: halted
      reason: budget
      summary: ...max_iterations...
      messages: [{user: Go.}, {call: [step]}, {results: [ok]}, {call: [step]}, {results: [ok]}]
  - Finished: {outcome: answered, text: Done., cycle_count: 1}
