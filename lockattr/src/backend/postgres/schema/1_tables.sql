-- Times are ms of the Unix time, by the server's clock. A `bound` is the most holders that its owner tolerates.

DO $$ BEGIN
  -- IF NOT EXISTS would need the right to create one even where it exists.
  IF to_regnamespace('lockattr') IS NULL THEN CREATE SCHEMA lockattr; END IF;
END $$;

-- One row for each key that is held. Every change to a lock first locks its row. No column that a
-- renewal writes has an index.
CREATE TABLE IF NOT EXISTS lockattr.locks (
  id bytea PRIMARY KEY,                          -- the key's SHA-256, since an index entry has a size limit
  key bytea NOT NULL,
  sole text,                                     -- the token of an exclusive holder that has had no rival
  due bigint NOT NULL,                           -- its expiry; without one, nothing expires before this
  holders integer NOT NULL DEFAULT 0,
  bound bigint,                                  -- the least among the holders
  at_bound integer NOT NULL DEFAULT 0,           -- how many have it
  waiters integer NOT NULL DEFAULT 0,
  head bigint NOT NULL DEFAULT 0,                -- no place is lower
  tail bigint NOT NULL DEFAULT 0                 -- the next place
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);

CREATE TABLE IF NOT EXISTS lockattr.holders (
  id bytea, token text COLLATE "C", expiry bigint NOT NULL, bound bigint NOT NULL,
  since bigint, remark text,                     -- where the token does not describe its holder
  PRIMARY KEY (id, token)
) WITH (fillfactor = 70, autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);

CREATE TABLE IF NOT EXISTS lockattr.waiters (
  id bytea, place bigint, client text COLLATE "C" NOT NULL, token text COLLATE "C" NOT NULL,
  ttl bigint NOT NULL, bound bigint NOT NULL, life bigint NOT NULL,
  PRIMARY KEY (id, place), UNIQUE (id, client, token)
) WITH (autovacuum_vacuum_scale_factor = 0.02, vacuum_truncate = false);

-- A client's places count only until its deadline. If it returns after that, it has a new life, and must ask again.
CREATE TABLE IF NOT EXISTS lockattr.clients (
  client text COLLATE "C" PRIMARY KEY, deadline bigint NOT NULL, life bigint NOT NULL, listens boolean NOT NULL
) WITH (fillfactor = 50, vacuum_truncate = false);

-- What clients tell each other of their waits, to find deadlocks.
CREATE TABLE IF NOT EXISTS lockattr.boards (
  id bytea PRIMARY KEY, key bytea NOT NULL, body text NOT NULL, due bigint NOT NULL
) WITH (fillfactor = 50, vacuum_truncate = false);

-- The last fence that was drawn.
CREATE TABLE IF NOT EXISTS lockattr.counter (
  one boolean PRIMARY KEY DEFAULT true CHECK (one), fence bigint NOT NULL
);

-- The highest fence that verify has seen for each key.
CREATE TABLE IF NOT EXISTS lockattr.fences (id bytea PRIMARY KEY, key text NOT NULL, fence bigint NOT NULL);
