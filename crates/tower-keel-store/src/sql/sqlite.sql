CREATE TABLE IF NOT EXISTS keel_idempotency (
    id        BLOB    PRIMARY KEY NOT NULL,
    token     BLOB    NOT NULL,
    lease_end INTEGER NOT NULL,
    expires   INTEGER NOT NULL,
    outcome   BLOB
);
CREATE INDEX IF NOT EXISTS keel_idempotency_expires ON keel_idempotency (expires);
