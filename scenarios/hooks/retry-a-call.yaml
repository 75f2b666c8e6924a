# A tool runs again only when a hook asks. The model gets one result.
loopl: 1
tools:
  fetch:
    calls: [raise: ConnectionError]
    returns: the page
hooks:
  - {on: AfterToolCallEvent, nth: 1, set: {retry: true}}
model: [call: fetch, Done.]
steps:
  - prompt: Fetch it.
expect:
  - ToolRan: {call: c1}
  - ToolRan: {call: c1}
  - ToolFinished: {status: success, result: the page}
  - Finished: answered
