# With too many tools to show, the model gets the matches and finds others, also one that is added.
loopl: 1
context_length: 1000
tools:
  weather: {description: &long "This text stands for the long description that a real tool has, which takes a good part of the context once there are several of them. It goes on about limits, units, rates and errors, and it repeats itself, as such descriptions do. A model would have to read all of it before the first word of a prompt, so it is shown only if it matches."}
  mail: {description: *long}
  calendar: {description: *long}
  music: {description: *long}
  lights: {description: *long}
model:
  - call: {find_tools: {query: printer}}
  - call: printer
  - Printed.
steps:
  - add_tool: {name: printer, tool: printed}
  - remove_tool: music
  - remove_tool: music
  - prompt: Weather on paper, with music.
expect:
  - Refused: RemoveTool
  - ModelCalled: {tools: [find_tools, weather]}
  - ToolFinished: find_tools
  - ModelCalled: {tools: [find_tools, weather, printer]}
  - ToolFinished: {name: printer, result: printed}
  - ModelCalled
  - Finished: answered
