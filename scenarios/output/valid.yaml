# With an output schema, the model is told of it, may still use tools, and its answer is parsed.
loopl: 1
tools: {weather: 21 degrees}
model: [call: weather, '{"celsius": 21}']
steps:
  - prompt:
      text: How warm is it?
      output: &schema {type: object, properties: {celsius: {type: number}}, required: [celsius]}
expect:
  - State: CallingModel
  - ModelCalled: {output_schema: *schema}
  - State: RunningTools
  - State: CallingModel
  - ModelCalled
  - State: CheckingOutput
  - State: Idle
  - Finished: {outcome: answered, output: {celsius: 21}}
