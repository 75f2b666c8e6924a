-- What a conversation's tools keep in `ToolContext.state`, as one JSON object.
CREATE TABLE tool_states (
    conversation TEXT PRIMARY KEY REFERENCES conversations ON DELETE CASCADE,
    tool_state TEXT NOT NULL
);
