# An exclusive tool never overlaps itself, even across conversations. Other tools do not wait.
loopl: 1
tools:
  camera: {takes: 3, exclusive: true}
  clock: {takes: 1}
model:
  - {conversation: a, call: [camera, camera: {zoom: 2}]}
  - {conversation: b, call: [camera, clock]}
  - {say: Done., times: 2}
steps:
  - prompt: {text: Look twice., conversation: a}
  - prompt: {text: Look., conversation: b}
expect:
  - ToolRan: {name: camera, conversation: a, at: 0}
  - ToolRan: {name: clock, conversation: b, at: 0}
  - ToolRan: {name: camera, conversation: a, at: 3}
  - ToolRan: {name: camera, conversation: b, at: 6}
  - Finished: {conversation: a, at: 6}
  - Finished: {conversation: b, at: 9}
