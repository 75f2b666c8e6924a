# The default model cannot see. It refuses a prompt's image, and reads a note for a tool's.
loopl: 1
vision: false
models: {seeing: {context_length: 100000}}
tools:
  screenshot: {returns: The desktop., images: 1280x720}
model:
  - A floor plan.
  - call: screenshot
  - I cannot see it.
steps:
  - prompt: {text: What is this?, images: 640x480}
  - prompt: {text: What is this?, images: 640x480, model: seeing}
  - restart
  - prompt: Take a screenshot.
expect:
  - ForceStop: {reason: no_vision}
  - ModelCalled: {model: seeing, messages: [{user: What is this?, images: [640x480]}]}
  - Finished: answered
  - ModelCalled:
      model: null
      messages:
        - user: "[An image is left out...]\nWhat is this?"
        - assistant: A floor plan.
        - user: Take a screenshot.
  - ToolFinished: {result: The desktop., images: [1280x720]}
  - ModelCalled: {messages: [..., ..., ..., ..., {results: ["The desktop.\n[An image is left out...]"]}]}
  - Finished: answered
