CREATE TABLE IF NOT EXISTS keel_idempotency (
    id        BYTEA  PRIMARY KEY,
    token     BYTEA  NOT NULL,
    lease_end BIGINT NOT NULL,
    expires   BIGINT NOT NULL,
    outcome   BYTEA
);
CREATE INDEX IF NOT EXISTS keel_idempotency_expires ON keel_idempotency (expires);
