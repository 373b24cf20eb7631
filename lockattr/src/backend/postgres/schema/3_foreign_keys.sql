-- Holders and waiters go with their lock's row, so deleting that row frees the key and ends every hold on it.
-- Adding the constraints stops all changes to locks until this transaction ends.
DO $$
DECLARE patience text := current_setting('lock_timeout'); child text; loose text[] := ARRAY(
  SELECT name FROM unnest('{holders,waiters}'::text[]) AS name
  WHERE NOT EXISTS (SELECT FROM pg_constraint WHERE conrelid = ('lockattr.' || name)::regclass AND contype = 'f'));
BEGIN
  IF loose = '{}' THEN RETURN; END IF;
  -- Renewals queue behind this request, so it must not wait long.
  IF patience::interval NOT BETWEEN '1ms' AND '500ms' THEN PERFORM set_config('lock_timeout', '500ms', true); END IF;
  LOCK lockattr.locks IN EXCLUSIVE MODE;
  FOREACH child IN ARRAY loose LOOP
    -- What earlier deletions have left behind.
    EXECUTE format('DELETE FROM lockattr.%I AS c WHERE NOT EXISTS (SELECT FROM lockattr.locks WHERE id = c.id AND sole IS NULL)', child);
    EXECUTE format('ALTER TABLE lockattr.%I ADD FOREIGN KEY (id) REFERENCES lockattr.locks ON DELETE CASCADE', child);
  END LOOP;
  -- A key that has admitted too many loses them all, since nothing tells which of them is the rightful one.
  DELETE FROM lockattr.holders WHERE id IN (SELECT id FROM lockattr.holders GROUP BY id HAVING count(*) > min(bound));
  -- Those deletions may have spoilt the counts. A lock that is due has its holders counted again by the next request.
  UPDATE lockattr.locks AS l SET due = 0, holders = greatest(holders, 1), head = 0,
    waiters = (SELECT count(*) FROM lockattr.waiters WHERE id = l.id) WHERE sole IS NULL;
  PERFORM set_config('lock_timeout', patience, true);
END $$;
