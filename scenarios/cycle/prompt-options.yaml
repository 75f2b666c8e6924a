# A prompt's own system prompt, tools and context hold for it alone. The narrowing is enforced.
loopl: 1
system_prompt: You are the admin.
tools: {read: contents, erase: gone}
model:
  - call: [read, erase]
  - I may only read.
  - Hello.
steps:
  - prompt: {text: Erase it., system_prompt: You are a guest., tools: [read], context: {user: ann}}
  - prompt: Hi
expect:
  - ModelCalled: {system_prompt: You are a guest., tools: [read], messages: [{user: Erase it.}]}
  - ToolRan: {name: read, context: {user: ann}}
  - ModelCalled: {system_prompt: You are a guest.}
  - Finished: {messages: [..., ..., {results: [contents, ...no tool named 'erase'...]}, ...]}
  - ModelCalled: {system_prompt: You are the admin., tools: [read, erase]}
  - Finished: answered
