-- When verify last passed a proof for the key. The column has no index, so those updates stay cheap.
DO $$
DECLARE patience text := current_setting('lock_timeout');
BEGIN
  IF EXISTS (SELECT FROM pg_attribute WHERE attrelid = 'lockattr.fences'::regclass AND attname = 'used') THEN RETURN; END IF;
  -- Calls of verify queue behind this request, so it must not wait long.
  IF patience::interval NOT BETWEEN '1ms' AND '500ms' THEN PERFORM set_config('lock_timeout', '500ms', true); END IF;
  ALTER TABLE lockattr.fences ADD used timestamptz NOT NULL DEFAULT now();
  PERFORM set_config('lock_timeout', patience, true);
END $$;
