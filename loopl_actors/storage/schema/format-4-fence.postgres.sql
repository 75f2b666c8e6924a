-- What `writes.apply` does once it has the result of a commit's fence, done without a round trip.
CREATE FUNCTION after_fence(passed bigint, ancestor text, moment double precision) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF passed = 0 THEN
        RAISE serialization_failure USING MESSAGE = 'another commit came first';
    END IF;
    WHILE ancestor IS NOT NULL LOOP
        UPDATE conversations SET updated = greatest(updated, moment) WHERE id = ancestor
        RETURNING parent INTO ancestor;
    END LOOP;
END $$;
