# One user cannot steer a run that has another's rights: the prompt queues instead.
loopl: 1
tools:
  search: {takes: 5}
model: [call: search, For Ann., For Bob.]
steps:
  - prompt: {text: Find a hotel., context: {user: ann}}
  - prompt: {text: Book it., context: {user: bob}, if_busy: steer, at: 1}
expect:
  - Finished: {run: r1, messages: [{user: Find a hotel.}, ..., ..., {assistant: For Ann.}]}
  - Finished: {run: r2, joined: null, text: For Bob.}
