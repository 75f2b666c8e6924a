# A prompt that replaces closes suspended runs as halted. Their text stays, and their calls get results.
loopl: 1
tools:
  pay: {takes: 10}
model: [call: pay, Hello.]
steps:
  - prompt: Pay.
  - prompt: Then tell me.
  - crash: {at: 1}
  - restart
  - prompt: {text: Hi, if_busy: replace}
  - get_runs
  - get_messages: {history: true}
expect:
  - ToolRan: pay
  - Finished: {run: r1, outcome: halted, reason: superseded}
  - Finished: {run: r2, outcome: halted, reason: superseded}
  - Finished: {run: r3, outcome: answered}
  - Runs: [r1: halted, r2: halted, r3: answered]
  - Messages:
      - user: Pay.
      - call: [pay]
      - results: [...may or may not have run...]
      - user: Then tell me.
      - user: Hi
      - assistant: Hello.
