# A prompt that cannot run still gets its one terminal event, and the model is not called.
loopl: 1
config: {limits: {max_prompt_chars: 20}}
steps:
  - prompt:
  - prompt: "  "
  - prompt: This is longer than twenty characters.
  - prompt: {text: Hi, tools: [nothing]}
watch: [Accepted, ModelCalled]
expect:
  - ForceStop: {run: r1, outcome: failed, reason: empty}
  - ForceStop: {run: r2, outcome: failed, reason: empty}
  - ForceStop: {run: r3, outcome: failed, reason: too_large, summary: ...max_prompt_chars...}
  - ForceStop: {run: r4, outcome: failed, reason: unknown_tool}
