# A steering prompt joins the run before its next model call, and its result names that run.
loopl: 1
tools:
  search: {returns: ten hotels, takes: 5}
model:
  - call: search
  - Here is a cheap one.
steps:
  - prompt: Find a hotel.
  - prompt: {text: A cheap one., if_busy: steer, at: 1}
expect:
  - ModelCalled
  - ModelCalled: [{user: Find a hotel.}, {call: [search]}, {results: [ten hotels]}, {user: A cheap one.}]
  - Finished: {run: r1, text: Here is a cheap one.}
  - Finished: {run: r2, joined: r1, text: Here is a cheap one.}
