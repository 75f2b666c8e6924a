# No call of a cut-off reply runs. The reply is stored with a note, and no text continues it.
loopl: 1
tools: {now: noon, save: saved}
model:
  - {say: Saving., call: [now, save: '{"text": "ab'], stop_reason: max_tokens}
  - I will write it in pieces.
steps:
  - prompt: Save a long text.
  - prompt:
watch: [ToolStarted, ToolRan]
expect:
  - ModelCalled: [{user: Save a long text.}]
  - ForceStop: {outcome: halted, reason: output_limit, summary: ...smaller pieces...}
  - ModelCalled: [{user: Save a long text.}, {assistant: Saving....now...save...output limit...}]
  - Finished: {outcome: answered, text: I will write it in pieces.}
