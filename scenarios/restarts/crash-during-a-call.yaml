# A call that had started is never run again. One that had finished keeps its result.
loopl: 1
tools:
  read: {returns: the invoice, takes: 1}
  pay: {returns: paid, takes: 10}
model:
  - call: [read, pay]
  - Check whether it was paid.
steps:
  - prompt: Pay the invoice.
  - crash: {at: 5}
  - restart
  - resume
expect:
  - ToolRan: read
  - ToolRan: pay
  - Runs: [r1: suspended]
  - Finished:
      run: r1
      outcome: answered
      messages: [..., ..., {results: [the invoice, ...may or may not have run...]}, ...]
