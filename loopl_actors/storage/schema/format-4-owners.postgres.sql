-- The replica that may commit a conversation. `family` is the name of its topmost ancestor, and
-- all the rows of a family that have an owner have the same one. A conversation that is idle has
-- no row. One whose owner is dead or '' is there to be taken over.
CREATE TABLE owners (
    conversation text COLLATE "C" PRIMARY KEY,
    family text COLLATE "C" NOT NULL,
    owner text COLLATE "C" NOT NULL,
    since timestamptz NOT NULL DEFAULT now()
);
CREATE INDEX owners_by_family ON owners (family);
CREATE INDEX owners_by_owner ON owners (owner);

-- Whoever takes a conversation from a dead replica deletes its row, which tells it of its loss.
CREATE UNLOGGED TABLE replicas (
    address text COLLATE "C" PRIMARY KEY,
    takes_over boolean NOT NULL
);

CREATE INDEX ticks_by_deadline ON waits (deadline) WHERE kind = 'schedule';

CREATE FUNCTION family_of(conversation text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    above text := (SELECT parent FROM conversations WHERE id = conversation);
BEGIN
    RETURN CASE WHEN above IS NULL THEN conversation ELSE family_of(above) END;
END $$;

-- After a restart of the server, all owners have five seconds in which to connect again.
CREATE FUNCTION stands(owner text, since timestamptz) RETURNS boolean LANGUAGE sql VOLATILE
RETURN owner <> '' AND (
    since < pg_postmaster_start_time() AND now() < pg_postmaster_start_time() + interval '5 s'
    OR alive(owner));

CREATE FUNCTION owned_elsewhere(name text, replica text) RETURNS boolean LANGUAGE sql VOLATILE
RETURN EXISTS (
    SELECT FROM owners WHERE conversation = name AND owner <> replica AND stands(owner, since));
