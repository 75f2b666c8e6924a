# A tool reports its progress. Its state is kept if it returns, and outlasts a restart.
loopl: 1
tools:
  build: {progress: [queued, {message: linking, fraction: 0.9}], state: {branch: main, log: [1]}}
  broken: {state: {branch: lost}, raise: ValueError}
  tidy: {unset: log}
model:
  - call: [build, broken]
  - Built.
  - call: tidy
  - Tidied.
steps:
  - prompt: Build.
  - restart
  - prompt: Tidy.
  - get_state
expect:
  - ToolRan: {name: build, state: {}}
  - ToolRan: broken
  - ToolProgress: {name: build, message: queued, fraction: null}
  - ToolProgress: {name: build, message: linking, fraction: 0.9}
  - Finished: answered
  - ToolRan: {name: tidy, state: {branch: main, log: [1]}}
  - Finished: answered
  - ToolState: {state: {branch: main}}
