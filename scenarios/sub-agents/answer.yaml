# A sub-agent has its own conversation, system prompt and tools. Its events name their parent.
loopl: 1
system_prompt: You manage.
tools:
  research:
    agent:
      system_prompt: You research.
      tools: {search: 8849 m}
model:
  - call: {research: {task: "How high is Everest?"}}
  - call: search
  - It is 8849 m.
  - Everest is 8849 m high.
steps:
  - prompt: Find out about Everest.
expect:
  - ModelCalled: {system_prompt: You manage., tools: [research], parent: null}
  - ModelCalled:
      conversation: research/1
      parent: default
      system_prompt: You research.
      tools: [search]
      messages: [{user: "How high is Everest?"}]
  - ToolFinished: {name: search, parent: default}
  - ModelCalled: {conversation: research/1}
  - Finished: {conversation: research/1, parent: default}
  - ToolFinished: {name: research, status: success, result: It is 8849 m.}
  - ModelCalled: {conversation: default}
  - Finished: {conversation: default, text: Everest is 8849 m high., tool_calls: 2}
