# An answer that does not fit goes back to the model, with what is wrong with it.
loopl: 1
model: ['{"celsius": "warm"}', '{"celsius": 21}']
steps:
  - prompt:
      text: How warm is it?
      output: {type: object, properties: {celsius: {type: number}}, required: [celsius]}
expect:
  - ModelCalled
  - ModelCalled: [..., ..., {user: ...does not fit...number...}]
  - Finished: {outcome: answered, output: {celsius: 21}, cycle_count: 2}
