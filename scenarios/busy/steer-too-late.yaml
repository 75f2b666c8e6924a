# With no model call left to join, a steering prompt runs by itself.
loopl: 1
model:
  - {say: Here is one., takes: 5}
  - Here is a cheap one.
steps:
  - prompt: Find a hotel.
  - prompt: {text: A cheap one., if_busy: steer, at: 1}
expect:
  - Finished: {run: r1, text: Here is one.}
  - Finished: {run: r2, joined: null, text: Here is a cheap one.}
