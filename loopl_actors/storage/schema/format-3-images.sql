-- Messages and prompts name an image by `id`, the SHA-256 of its `data`.
CREATE TABLE images (
    id TEXT PRIMARY KEY,
    media_type TEXT NOT NULL,
    width INTEGER NOT NULL,
    height INTEGER NOT NULL,
    data BLOB NOT NULL
);

-- `run_id` is that of a prompt that has the image, or '' for the conversation's messages.
-- There is no cascade, since the image has to go with its last use.
CREATE TABLE image_uses (
    conversation TEXT NOT NULL REFERENCES conversations,
    run_id TEXT NOT NULL,
    image TEXT NOT NULL REFERENCES images,
    PRIMARY KEY (conversation, run_id, image)
);
CREATE INDEX image_uses_by_image ON image_uses (image);
