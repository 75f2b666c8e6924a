# By default the third identical call only warns. The order of keys does not matter.
loopl: 1
tools: {recall: nothing}
model:
  - call: {recall: {key: a, depth: 1}}
  - call: {recall: {depth: 1, key: a}}
  - call: {recall: {key: a, depth: 1}}
  - I found nothing.
steps:
  - prompt: Remember.
expect:
  - ToolRan: recall
  - ToolRan: recall
  - LoopWarning: {tools: [recall], repeats: 3}
  - ToolRan: recall
  - Finished: answered
