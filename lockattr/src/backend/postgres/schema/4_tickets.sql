-- A row of `waiters` is a client's ticket. Its `place` is the arrival of its first caller, in microseconds.
DO $$
DECLARE patience text := current_setting('lock_timeout');
BEGIN
  IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'lockattr.waiters'::regclass AND attname = 'callers') THEN RETURN; END IF;
  -- Requests for locks queue behind this one, so it must not wait long.
  IF patience::interval NOT BETWEEN '1ms' AND '500ms' THEN PERFORM set_config('lock_timeout', '500ms', true); END IF;
  ALTER TABLE lockattr.waiters
    ADD callers integer NOT NULL DEFAULT 1,                 -- how many wait in its client
    ADD barrier bigint NOT NULL DEFAULT 0,                  -- an ask with its bound may pass it, if it arrived before this
    ADD expiry bigint NOT NULL DEFAULT 9223372036854775807; -- it ends then, even if its client lives on
  PERFORM set_config('lock_timeout', patience, true);
END $$;
