# After two corrections the run fails. An answer that does not fit is never given as one.
loopl: 1
model:
  - {say: Rather warm., times: 3}
steps:
  - prompt:
      text: How warm is it?
      output: {type: object, properties: {celsius: {type: number}}, required: [celsius]}
expect:
  - ForceStop: {outcome: failed, reason: invalid_output, output: null}
