# The host may set the window of an idle conversation. The history loses nothing.
loopl: 1
model: [A long answer., Yes.]
steps:
  - prompt: A long question.
  - replace_messages: [user: In short., assistant: Understood.]
  - prompt: Still there?
  - get_messages: {history: true}
expect:
  - ModelCalled
  - Finished
  - Done: ReplaceMessages
  - ModelCalled: [{user: In short.}, {assistant: Understood.}, {user: "Still there?"}]
  - Finished
  - Messages: [{user: A long question.}, {assistant: A long answer.}, {user: In short.}, ..., ..., ...]
