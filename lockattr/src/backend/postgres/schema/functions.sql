-- Each function calls only those above it. Each ON CONFLICT names its columns, so that it fails where a primary key is missing.
-- `row_security = off` makes a row that a policy would hide an error.
--
-- A function whose behaviour changes gets a new name. Processes of the release before then keep their own through an upgrade.

-- The time at which a fence was drawn. Null for a number that is too small to be one of the library's.
CREATE OR REPLACE FUNCTION lockattr.drawn_at(fence bigint) RETURNS timestamptz LANGUAGE sql IMMUTABLE AS $$
  SELECT CASE WHEN fence >= 1e15 THEN to_timestamp(least(fence, 1e17) / 1e6) END
$$;

-- Looks at `sample` rows of `fences` from `start` on, and deletes those that nobody has used for two weeks.
-- Where a row is missing, verify refuses a proof that is one week old. The other week allows for wrong clocks.
CREATE OR REPLACE FUNCTION lockattr.prune_fences(start bytea, sample integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
  DELETE FROM lockattr.fences WHERE id = ANY (ARRAY(
    SELECT id FROM lockattr.fences WHERE id = ANY (ARRAY(SELECT id FROM lockattr.fences WHERE id >= start ORDER BY id LIMIT sample))
      AND used < clock_timestamp() - interval '14 days' AND lockattr.drawn_at(fence) < clock_timestamp() - interval '14 days'
    FOR UPDATE SKIP LOCKED));
-- It runs in a user's transaction, which it must not fail.
EXCEPTION WHEN insufficient_privilege OR serialization_failure THEN NULL;
END $$;

-- Call it first in a transaction, with the text of `lease.proof()`. It holds a row for each key until the commit,
-- and raises LK001 if a later holder has been here. It goes in the keys' byte order, so two calls never wait for each other.
-- A proof is `v1:COUNT[KEY=FENCE,...]`. In a key, `~` and three octal digits stand for one byte.
-- An entry that starts with `~377` is no key. It has a later fence, at whose draw the lease still lasted.
CREATE OR REPLACE FUNCTION lockattr.verify(proof text) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
  opening text := substring(left(proof, 16) FROM '^v1:[1-9][0-9]{0,8}[[]');
  entries text[] := string_to_array(left(substr(proof, length(opening) + 1), -1), ',');
  name bytea; shown text; claimed bigint; highest bigint; held_at bigint; is_new boolean; added integer := 0;
BEGIN
  -- All of it is checked first, so that a damaged proof is never reported as a stale one.
  IF (SELECT right(proof, 1) = ']' AND opening = 'v1:' || count(*) || '['
        AND count(DISTINCT split_part(entry, '=', 1) COLLATE "C") = count(*)
        AND bool_and(entry ~ '^(?:[A-Za-z0-9:._-]|~[0-3][0-7][0-7])+=[0-9]{1,19}$')
      FROM unnest(entries) AS entry) IS NOT TRUE THEN
    RAISE 'lockattr: the proof is null or malformed: pass the whole text that lease.proof() gave'
      USING ERRCODE = 'invalid_parameter_value';
  END IF;
  held_at := substring(proof FROM ',~377[0-9]+=([0-9]+)')::bigint;
  FOR name, claimed IN
    SELECT decode(replace(split_part(entry, '=', 1), '~', chr(92)), 'escape'), split_part(entry, '=', 2)::bigint
    FROM unnest(entries) AS entry WHERE NOT starts_with(entry, '~377') ORDER BY 1
  LOOP
    -- The column `key` is only for people to read. Text cannot hold NUL, or what the database's encoding lacks.
    BEGIN
      shown := convert_from(name, 'UTF8');
    EXCEPTION WHEN data_exception THEN
      shown := encode(name, 'escape');
    END;
    INSERT INTO lockattr.fences AS f VALUES (sha256(name), shown, claimed)
    ON CONFLICT (id) DO UPDATE SET fence = greatest(f.fence, excluded.fence), used = excluded.used
    RETURNING f.fence, f.xmax = 0 INTO highest, is_new;
    IF highest > claimed THEN
      RAISE 'lockattr: fence % is stale: a later holder of the lock has used %', claimed, highest
        USING ERRCODE = 'LK001', DETAIL = 'The key is ' || encode(name, 'escape') || '.';
    ELSIF is_new AND lockattr.drawn_at(greatest(claimed, held_at)) < clock_timestamp() - interval '7 days' THEN
      RAISE 'lockattr: fence % may be stale: its proof is over a week old, and a later holder may be forgotten', claimed
        USING ERRCODE = 'LK001', DETAIL = 'The key is ' || encode(name, 'escape') || '.', HINT = 'Call proof() for each transaction.';
    END IF;
    added := added + is_new::integer;
  END LOOP;
  -- Each new row pays for a look at four others. That is done in batches, so that few serializable transactions read them.
  IF added > 0 AND random() * 16 < added THEN
    PERFORM lockattr.prune_fences(sha256(proof::bytea), 4 * greatest(added, 16));
  END IF;
END $$;

-- The rest is for the library alone. Requests and answers are lines of words; docs/protocol.md lists them.

CREATE OR REPLACE FUNCTION lockattr.now() RETURNS bigint LANGUAGE sql AS $$
  SELECT floor(date_part('epoch', clock_timestamp()) * 1000)::bigint
$$;

CREATE OR REPLACE FUNCTION lockattr.sum_up(INOUT l lockattr.locks) LANGUAGE plpgsql AS $$
BEGIN
  SELECT sum(n) OVER (), bound, n, min(expiry) OVER () INTO l.holders, l.bound, l.at_bound, l.due
  FROM (SELECT bound, count(*) AS n, min(expiry) AS expiry FROM lockattr.holders WHERE id = l.id GROUP BY bound) AS kinds
  ORDER BY bound LIMIT 1;
  IF NOT FOUND THEN l.holders := 0; l.at_bound := 0; END IF;
END $$;

CREATE OR REPLACE FUNCTION lockattr.seat(INOUT l lockattr.locks, token text, expiry bigint, bound bigint) LANGUAGE plpgsql AS $$
BEGIN
  INSERT INTO lockattr.holders VALUES (l.id, $2, $3, $4);
  IF l.holders = 0 OR $4 < l.bound THEN l.bound := $4; l.at_bound := 0; END IF;
  l.at_bound := l.at_bound + ($4 = l.bound)::integer;
  l.due := CASE WHEN l.holders = 0 THEN $3 ELSE least(l.due, $3) END;
  l.holders := l.holders + 1;
END $$;

-- Locks the key's row, which it makes if need be.
--
-- Those who wait for a row that keeps changing all wake at each change, in no order, and some never get it.
-- So they first queue for an advisory lock, which is fair. Only a row in use costs a slot in the server's lock table.
CREATE OR REPLACE FUNCTION lockattr.open(name bytea, OUT l lockattr.locks) LANGUAGE plpgsql AS $$
BEGIN
  SELECT * INTO l FROM lockattr.locks WHERE id = sha256(name) FOR UPDATE SKIP LOCKED;
  IF NOT FOUND THEN
    PERFORM pg_advisory_xact_lock(hashtext('lockattr key'), hashtext(encode(id, 'hex'))) FROM lockattr.locks WHERE id = sha256(name);
    LOOP
      SELECT * INTO l FROM lockattr.locks WHERE id = sha256(name) FOR UPDATE;
      EXIT WHEN FOUND;
      INSERT INTO lockattr.locks (id, key, due) VALUES (sha256(name), name, 0) ON CONFLICT (id) DO NOTHING RETURNING * INTO l;
      EXIT WHEN FOUND;
    END LOOP;
  END IF;
  IF l.sole IS NOT NULL THEN l := lockattr.seat(l, l.sole, l.due, 1); l.sole := NULL; END IF;
END $$;

CREATE OR REPLACE FUNCTION lockattr.expire(INOUT l lockattr.locks, now bigint) LANGUAGE plpgsql AS $$
DECLARE gone integer;
BEGIN
  DELETE FROM lockattr.holders WHERE id = l.id AND expiry <= now;
  DELETE FROM lockattr.waiters AS w WHERE id = l.id
    AND NOT EXISTS (SELECT FROM lockattr.clients AS c WHERE c.client = w.client AND c.life = w.life AND deadline > now);
  GET DIAGNOSTICS gone = ROW_COUNT;
  l.waiters := l.waiters - gone;
  l := lockattr.sum_up(l);
END $$;

-- One step of a holder, or of an operator. `is_done` is false if the token does not hold the key.
--
-- The turns that hand a key over share the part of their tokens before the first comma. So a holder is found in the
-- range of the index that starts with that id.
CREATE OR REPLACE FUNCTION lockattr.apply_step(INOUT l lockattr.locks, word text[], now bigint, OUT is_done boolean) LANGUAGE plpgsql AS $$
DECLARE
  own text := split_part(word[2], ',', 1);
  -- A renewal that is still on its way does not match a token with a zero before its serial.
  former text := CASE WHEN word[1] = 'transfer' THEN word[4] ELSE word[2] END;
  kept text := overlay(former PLACING '0' FROM 11 + strpos(substr(former, 11), ':') FOR 0);
  ends bigint := now + word[3]::bigint;
  gone bigint;
BEGIN
  IF word[1] = 'force' THEN
    DELETE FROM lockattr.holders WHERE id = l.id AND token = coalesce(word[2], token);
    is_done := FOUND;
    l := lockattr.sum_up(l);
  ELSIF word[1] = 'release' AND ends = now THEN
    DELETE FROM lockattr.holders WHERE id = l.id AND token BETWEEN own AND own || ',~' RETURNING bound INTO gone;
    is_done := FOUND;
    l.holders := l.holders - is_done::integer;
    IF gone = l.bound THEN l.at_bound := l.at_bound - 1; END IF;
    IF l.at_bound = 0 AND l.holders > 0 THEN l := lockattr.sum_up(l); END IF;
  ELSIF word[1] = 'release' THEN
    UPDATE lockattr.holders SET token = kept, expiry = ends, since = CASE WHEN token = word[2] THEN since END
    WHERE id = l.id AND token BETWEEN own AND own || ',~' AND NOT EXISTS (SELECT FROM lockattr.holders WHERE id = l.id AND token = kept);
    is_done := FOUND;
  ELSIF word[1] = 'confirm' THEN
    UPDATE lockattr.holders SET token = word[2], since = NULL WHERE id = l.id AND token BETWEEN own AND own || ',~';
    is_done := FOUND;
  ELSE
    -- A renewal never shortens a lease, because it may arrive after a later one.
    UPDATE lockattr.holders SET expiry = greatest(expiry, ends) WHERE id = l.id AND token BETWEEN own AND own || ',~';
    is_done := FOUND;
    IF word[1] = 'transfer' AND NOT is_done THEN
      UPDATE lockattr.holders SET token = word[2], expiry = ends, since = NULL, remark = NULL WHERE id = l.id AND token = (
        SELECT min(token) FROM lockattr.holders WHERE id = l.id AND split_part(token, ',', 1) IN (split_part(kept, ',', 1), split_part(former, ',', 1)));
      is_done := FOUND;
      -- A shared holder's late ask can have stored `former` beside its kept entry, where a second transfer would find it.
      DELETE FROM lockattr.holders WHERE id = l.id AND split_part(token, ',', 1) = split_part(former, ',', 1);
      IF FOUND THEN l := lockattr.sum_up(l); END IF;
    END IF;
  END IF;
  IF is_done AND ends > now AND word[1] IN ('release', 'transfer') THEN l.due := least(l.due, ends); END IF;
END $$;

-- A key's tickets that have not expired, from the place `head` on.
CREATE OR REPLACE FUNCTION lockattr.tickets(of bytea, head bigint, now bigint)
RETURNS TABLE (place bigint, client text, token text, bound bigint, callers integer, barrier bigint, deadline bigint, listens boolean)
LANGUAGE sql STABLE AS $$
  SELECT w.place, w.client, w.token, w.bound, w.callers, w.barrier, least(c.deadline, w.expiry), c.listens
  FROM lockattr.waiters AS w CROSS JOIN LATERAL (SELECT * FROM lockattr.clients WHERE client = w.client LIMIT 1) AS c
  WHERE w.id = $1 AND w.place >= $2 AND c.life = w.life AND least(c.deadline, w.expiry) > $3
$$;

-- An ask may pass the tickets of its own bound, up to their barrier, if it leaves room for all their callers.
-- The ticket of `asker` is not in its way.
CREATE OR REPLACE FUNCTION lockattr.may_enter(l lockattr.locks, wanted bigint, arrival bigint, asker text, now bigint) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE room bigint := CASE WHEN l.holders = 0 THEN wanted ELSE least(l.bound, wanted) - l.holders END;
BEGIN
  IF room <= 0 OR l.waiters = 0 THEN RETURN room > 0; END IF;
  RETURN (
    SELECT count(*) = 0 OR (count(*) < 128 AND bool_and(bound = wanted AND barrier > arrival) AND sum(callers) < room)
    FROM (SELECT * FROM lockattr.tickets(l.id, l.head, now) WHERE place < arrival AND client IS DISTINCT FROM asker
      ORDER BY place LIMIT least(wanted, 128)) AS earlier);
END $$;

-- Drops the dead tickets at the head, and wakes the client of the first live one if its turn has come. The key then waits
-- for it to ask. It is also woken if a holder has just ended and `is_kept`, to learn for how long the key is kept.
CREATE OR REPLACE FUNCTION lockattr.wake_first(INOUT l lockattr.locks, is_kept boolean, now bigint) LANGUAGE plpgsql AS $$
DECLARE first record; gone integer; fits boolean;
BEGIN
  SELECT * INTO first FROM lockattr.tickets(l.id, l.head, now) ORDER BY place LIMIT 1;
  DELETE FROM lockattr.waiters WHERE id = l.id AND place >= l.head AND place < coalesce(first.place, l.tail);
  GET DIAGNOSTICS gone = ROW_COUNT;
  -- An operator may have deleted tickets, and left the count too high.
  IF first.place IS NULL THEN l.waiters := 0; RETURN; END IF;
  l.waiters := greatest(l.waiters - gone, 1);
  l.head := first.place;
  fits := l.holders = 0 OR l.holders < least(l.bound, first.bound);
  IF fits THEN l.due := least(l.due, now + 100); END IF;
  IF NOT first.listens OR octet_length(l.key) > 3900 THEN RETURN; END IF;
  IF fits OR is_kept THEN
    PERFORM pg_notify('lockattr_' || first.client, '0 ' || encode(l.key, 'hex'));
  END IF;
END $$;

CREATE OR REPLACE FUNCTION lockattr.describe_holder(h lockattr.holders, now bigint) RETURNS text LANGUAGE sql IMMUTABLE AS $$
  SELECT (h.expiry - now)::text || ' ' || h.bound::text || ' ' || coalesce((now - h.since)::text, '-') || ' ' || h.token
$$;

-- What follows the letters in the answer to an exchange. One line has the oldest rival ticket's age in microseconds, the tickets
-- ahead of the asker's, and the ms left to the first ticket if it is a rival's. The next has a holder.
CREATE OR REPLACE FUNCTION lockattr.outlook(l lockattr.locks, asker text, micros bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE now bigint := micros / 1000; own bigint; rival record; queue text := '0 0 -'; holder text;
BEGIN
  IF l.waiters > 0 THEN
    SELECT place, deadline INTO rival FROM lockattr.tickets(l.id, l.head, now) WHERE client <> asker ORDER BY place LIMIT 1;
    IF FOUND THEN
      SELECT place INTO own FROM lockattr.waiters WHERE id = l.id AND client = asker;
      queue := greatest(micros - rival.place, 0) || CASE WHEN own < rival.place THEN ' 0 -'
        ELSE ' ' || (SELECT count(*) FROM lockattr.waiters WHERE id = l.id AND place >= l.head AND place < own) || ' ' || rival.deadline - now END;
    END IF;
  END IF;
  IF l.sole IS NOT NULL THEN
    holder := (l.due - now) || ' 1 - ' || l.sole;
  ELSIF l.holders > 0 THEN
    -- The first to expire, or of many, any.
    SELECT lockattr.describe_holder(h, now) INTO holder FROM (SELECT * FROM lockattr.holders WHERE id = l.id LIMIT 32) AS h ORDER BY expiry LIMIT 1;
  END IF;
  RETURN E'\n' || queue || E'\n' || coalesce(holder, '');
END $$;

-- The answer to an exchange that would change nothing, without locking the key's row. Null for any other.
-- That is a check-in whose ticket stands as it is, or one attempt, while the key cannot be had.
CREATE OR REPLACE FUNCTION lockattr.check_in(name bytea, steps text[], asker text, born bigint, micros bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  now bigint := micros / 1000; l lockattr.locks; own lockattr.waiters;
  queue text[] := CASE WHEN starts_with(steps[2], 'queue') THEN string_to_array(steps[2], ' ') END;
  ask text[] := string_to_array(steps[2 + (queue IS NOT NULL)::integer], ' ');
BEGIN
  IF ask[1] IS DISTINCT FROM 'ask' OR (queue IS NULL AND cardinality(steps) > 2) THEN RETURN NULL; END IF;
  SELECT * INTO l FROM lockattr.locks WHERE id = sha256(name) AND (due > now OR (holders = 0 AND sole IS NULL));
  IF NOT FOUND THEN RETURN NULL; END IF;
  IF queue IS NULL THEN
    IF l.sole <> ask[2] OR (l.holders > 0 AND l.holders >= least(l.bound, ask[4]::bigint)
      AND NOT EXISTS (SELECT FROM lockattr.holders WHERE id = l.id AND token = ask[2])) THEN
      RETURN 'r' || lockattr.outlook(l, asker, micros);
    END IF;
    RETURN NULL;
  END IF;
  SELECT * INTO own FROM lockattr.waiters WHERE id = l.id AND client = asker AND token = ask[2] AND life = born AND expiry > now + 10000
    AND callers = queue[3]::integer AND (barrier = 9223372036854775807) = (queue[5] = 'none');
  IF NOT FOUND OR lockattr.may_enter(l, own.bound, own.place - queue[4]::bigint, asker, now) THEN RETURN NULL; END IF;
  RETURN rpad('q', cardinality(steps) - 2, 'r') || lockattr.outlook(l, asker, micros);
END $$;

-- Replaces the asker's ticket if `steps` has a line `queue`, and answers each ask with a letter.
CREATE OR REPLACE FUNCTION lockattr.ask_each(INOUT l lockattr.locks, steps text[], asker text, born bigint, micros bigint, OUT letters text) LANGUAGE plpgsql AS $$
DECLARE now bigint := micros / 1000; step text; word text[]; queue text[]; former lockattr.waiters; arrival bigint; rank bigint; holds_place boolean;
BEGIN
  letters := '';
  FOREACH step IN ARRAY steps LOOP
    word := string_to_array(step, ' ');
    IF word[1] = 'queue' THEN
      queue := word;
      DELETE FROM lockattr.waiters WHERE id = l.id AND client = asker RETURNING * INTO former;
      l.waiters := l.waiters - FOUND::integer;
    END IF;
    CONTINUE WHEN word[1] <> 'ask';
    IF strpos(letters, 'q') > 0 THEN letters := letters || 'r'; CONTINUE; END IF;
    -- A request that was slow on its way must not move a ticket back.
    arrival := least(micros - word[5]::bigint, CASE WHEN former.token = word[2] THEN former.place END);
    rank := least(arrival, CASE WHEN letters = '' THEN micros - word[5]::bigint - queue[4]::bigint END);
    -- Callers who have no ask in this request need a ticket, or rivals would pass them.
    holds_place := queue IS NOT NULL AND step = steps[cardinality(steps)] AND letters <> '' AND queue[3]::integer > length(letters) + 1;
    UPDATE lockattr.holders SET expiry = greatest(expiry, now + word[3]::bigint) WHERE l.holders > 0 AND id = l.id AND token = word[2];
    IF FOUND THEN
      letters := letters || 'g';
    ELSIF NOT holds_place AND lockattr.may_enter(l, word[4]::bigint, rank, NULL, now) THEN
      l := lockattr.seat(l, word[2], now + word[3]::bigint, word[4]::bigint);
      -- The token of a ticket is older than its grant.
      IF former.token = word[2] THEN UPDATE lockattr.holders SET since = now WHERE id = l.id AND token = word[2]; END IF;
      letters := letters || 'g';
    ELSIF queue IS NULL THEN
      letters := letters || 'r';
    ELSE
      LOOP
        INSERT INTO lockattr.waiters VALUES (l.id, arrival, asker, word[2], word[3]::bigint, word[4]::bigint, born,
          greatest(queue[3]::integer - length(letters), 1),
          CASE WHEN queue[5] = 'none' THEN 9223372036854775807 ELSE micros - queue[5]::bigint END, now + 20000)
        ON CONFLICT (id, place) DO NOTHING;
        EXIT WHEN FOUND;
        arrival := arrival + 1;
      END LOOP;
      l.head := CASE WHEN l.waiters > 0 THEN least(l.head, arrival) ELSE arrival END;
      l.tail := greatest(l.tail, arrival + 1);
      l.waiters := l.waiters + 1;
      letters := letters || 'q';
    END IF;
  END LOOP;
END $$;

CREATE OR REPLACE FUNCTION lockattr.micros() RETURNS bigint LANGUAGE sql AS $$
  SELECT round(date_part('epoch', clock_timestamp()) * 1000000)::bigint
$$;

-- Any change to a lock. The steps that ask for it come last.
CREATE OR REPLACE FUNCTION lockattr.change_lock(name bytea, steps text[], asker text, born bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
  l lockattr.locks := lockattr.open(name);
  micros bigint := lockattr.micros(); now bigint := micros / 1000;
  step text; word text[]; r record; letters text := ''; is_kept boolean := false;
BEGIN
  IF l.holders > 0 AND l.due <= now THEN l := lockattr.expire(l, now); END IF;
  FOREACH step IN ARRAY steps LOOP
    word := string_to_array(step, ' ');
    EXIT WHEN word[1] IN ('queue', 'ask');
    CONTINUE WHEN word[1] IN ('exchange', 'tidy');
    r := lockattr.apply_step(l, word, now);
    l := r.l;
    letters := letters || r.is_done::integer;
    IF word[1] = 'release' AND NOT r.is_done THEN
      DELETE FROM lockattr.waiters WHERE id = l.id AND client = asker AND token = word[2];
      l.waiters := l.waiters - FOUND::integer;
    END IF;
    is_kept := is_kept OR (word[1] = 'release' AND word[3] <> '0' AND r.is_done);
  END LOOP;
  IF word[1] IN ('queue', 'ask') THEN
    r := lockattr.ask_each(l, steps, asker, born, micros);
    l := r.l;
    letters := letters || r.letters;
  END IF;
  IF l.waiters > 0 THEN l := lockattr.wake_first(l, is_kept, now); END IF;

  IF l.holders = 0 AND l.waiters <= 0 THEN
    DELETE FROM lockattr.locks WHERE id = l.id;
  ELSE
    -- Even if nothing has changed, so that the commit waits for all before it. A key that waits for a ticket is due for a sweep.
    UPDATE lockattr.locks SET (sole, due, holders, bound, at_bound, waiters, head, tail)
      = (NULL, CASE WHEN l.holders > 0 THEN l.due ELSE 0 END, l.holders, l.bound, l.at_bound, l.waiters, l.head, l.tail) WHERE id = l.id;
  END IF;
  RETURN letters || CASE WHEN steps[1] = 'exchange' THEN lockattr.outlook(l, asker, micros) ELSE '' END;
END $$;

-- A line with the number of waiting calls, then one for each holder, and for each of the first 100 tickets.
CREATE OR REPLACE FUNCTION lockattr.inspect_lock(name bytea, now bigint) RETURNS text LANGUAGE plpgsql AS $$
BEGIN
  RETURN (
    WITH queue AS (SELECT * FROM lockattr.tickets(sha256(name), 0, now))
    SELECT concat_ws(E'\n',
      (SELECT coalesce(sum(callers), 0) FROM queue),
      (SELECT (due - now) || ' 1 - ' || sole FROM lockattr.locks WHERE id = sha256(name) AND due > now),
      (SELECT string_agg(lockattr.describe_holder(h, now), E'\n') FROM lockattr.holders AS h WHERE id = sha256(name) AND expiry > now),
      (SELECT string_agg('- ' || bound || ' - ' || token, E'\n' ORDER BY place) FROM (SELECT * FROM queue ORDER BY place LIMIT 100) AS first)));
END $$;

-- The requests that lock nothing.
CREATE OR REPLACE FUNCTION lockattr.run_query(name bytea, word text[], now bigint) RETURNS text LANGUAGE plpgsql AS $$
DECLARE missing text;
BEGIN
  CASE word[1]
  WHEN 'inspect' THEN RETURN lockattr.inspect_lock(name, now);
  WHEN 'read' THEN RETURN coalesce((SELECT body FROM lockattr.boards WHERE id = sha256(name) AND due > now), '');
  -- Each gives where to go on from, if anywhere, and the keys that start with `name`.
  WHEN 'locks' THEN RETURN (
    SELECT concat_ws(' ', CASE WHEN count(*) = 5000 THEN max(encode(id, 'hex') COLLATE "C") ELSE '' END,
      string_agg(encode(key, 'hex'), ' ') FILTER (WHERE position(name IN key) = 1))
    FROM (SELECT id, key FROM lockattr.locks WHERE id > decode(word[2], 'hex') ORDER BY id LIMIT 5000) AS page);
  WHEN 'boards' THEN RETURN (
    SELECT concat_ws(' ', '', string_agg(encode(key, 'hex'), ' ')) FROM lockattr.boards WHERE position(name IN key) = 1 AND due > now);
  WHEN 'missing' THEN
    SELECT string_agg(verbs || ' on ' || relations, '; ') INTO missing FROM (
      SELECT verbs, string_agg(relation, ', ') AS relations FROM (
        SELECT 'lockattr.' || t AS relation, string_agg(verb, ', ') AS verbs
        FROM unnest('{locks,holders,waiters,clients,boards,counter}'::text[]) AS t, unnest('{SELECT,INSERT,UPDATE,DELETE}'::text[]) AS verb
        WHERE NOT has_table_privilege('lockattr.' || t, verb) GROUP BY t) AS lacking
      GROUP BY verbs) AS kinds;
    IF missing IS NOT NULL THEN RETURN missing; END IF;
    -- It fails if row-level security applies to any of them.
    PERFORM FROM lockattr.locks, lockattr.holders, lockattr.waiters, lockattr.clients, lockattr.boards, lockattr.counter LIMIT 0;
    RETURN '';
  END CASE;
END $$;

-- Answers the requests in order. `must_last` is false if they have changed nothing that has to outlast a crash.
CREATE OR REPLACE FUNCTION lockattr.run_requests(asker text, listens boolean, names bytea[], requests text[], OUT answers text[], OUT must_last boolean)
LANGUAGE plpgsql AS $$
DECLARE now bigint := lockattr.now(); born bigint; name bytea; request text; steps text[]; word text[]; answer text;
BEGIN
  answers := '{}';
  must_last := false;
  IF listens IS NOT NULL THEN
    INSERT INTO lockattr.clients AS c SELECT asker, now + 1500, now, $2
    WHERE EXISTS (SELECT FROM unnest(requests) AS r WHERE starts_with(r, 'exchange'))
    ON CONFLICT (client) DO UPDATE SET deadline = excluded.deadline, listens = excluded.listens,
      life = CASE WHEN c.deadline > now THEN c.life ELSE now END RETURNING life INTO born;
  END IF;
  FOR i IN 1 .. cardinality(names) LOOP
    now := lockattr.now();
    name := names[i];
    request := requests[i];
    steps := string_to_array(request, E'\n');
    word := string_to_array(steps[1], ' ');
    answer := NULL;
    IF word[1] = 'seize' THEN
      INSERT INTO lockattr.locks (id, key, sole, due) VALUES (sha256(name), name, word[2], now + word[3]::bigint) ON CONFLICT (id) DO NOTHING;
      answer := FOUND::integer;
    ELSIF word[1] = 'release' AND word[3] = '0' THEN
      DELETE FROM lockattr.locks WHERE id = sha256(name) AND sole = word[2] RETURNING (due > now)::integer INTO answer;
    ELSIF word[1] = 'renew' THEN
      UPDATE lockattr.locks SET due = greatest(due, now + word[3]::bigint) WHERE id = sha256(name) AND sole = word[2] AND due > now;
      IF FOUND THEN answer := '1'; END IF;
    ELSIF word[1] = 'exchange' AND cardinality(steps) = 2 AND steps[2] LIKE 'release % 0' THEN
      -- This is how a guard that is dropped gives back its key.
      DELETE FROM lockattr.locks WHERE id = sha256(name) AND sole = split_part(steps[2], ' ', 2)
      RETURNING (due > now)::integer || E'\n0 0 -\n' INTO answer;
    ELSIF word[1] = 'exchange' THEN
      answer := lockattr.check_in(name, steps, asker, born, lockattr.micros());
    ELSIF word[1] = 'post' THEN
      INSERT INTO lockattr.boards VALUES (sha256(name), name, substr(request, strpos(request, E'\n') + 1), now + word[2]::bigint)
      ON CONFLICT (id) DO UPDATE SET body = excluded.body, due = excluded.due;
      answer := '1';
    ELSIF word[1] NOT IN ('release', 'renew', 'transfer', 'force', 'tidy') THEN
      answers[i] := lockattr.run_query(name, word, now);
      CONTINUE;
    END IF;
    IF answer IS NULL THEN answer := lockattr.change_lock(name, steps, asker, born); END IF;
    answers[i] := answer;
    -- A ticket, a confirmation or a plain release need not wait for the disk, which frees the key's row sooner. If a crash loses a ticket,
    -- its client asks for it again. The log is written in order, so the commit of the next grant covers a release.
    must_last := must_last OR CASE word[1] WHEN 'release' THEN word[3] <> '0'
      WHEN 'exchange' THEN request ~ E'\nrelease [^ ]+ [1-9]' OR answer ~ '^[01]*r*g' ELSE true END;
  END LOOP;
END $$;

-- One client's requests, as one transaction.
--
-- The first `patient` of them are in the byte order of their keys, so
-- that no two batches wait for each other, and wait 150 ms for a row. If that is not enough, they start again as the
-- others do: without waiting, and with the answer `locked` if another transaction is in their way.
--
-- These tables are often nearly empty, and a plan that was made then must still do when they are not.
CREATE OR REPLACE FUNCTION lockattr.run_batch(asker text, listens boolean, names bytea[], requests text[], patient integer) RETURNS text[] LANGUAGE plpgsql
SET enable_seqscan = off SET enable_bitmapscan = off SET jit = off SET plan_cache_mode = force_generic_plan SET lock_timeout = '2s'
SET row_security = off AS $$
DECLARE
  served record; free record; setting text; answers text[] := '{}'; must_last boolean := false; done integer;
BEGIN
  IF patient > 0 THEN
    setting := set_config('lock_timeout', '150ms', true);
    BEGIN
      served := lockattr.run_requests(asker, listens, names[:patient], requests[:patient]);
      answers := served.answers;
      must_last := served.must_last;
    EXCEPTION WHEN lock_not_available THEN NULL;
    END;
  END IF;
  done := cardinality(answers);
  IF done < cardinality(names) THEN
    setting := set_config('lock_timeout', '20ms', true);
    BEGIN
      -- This pass serves together all requests whose row in `locks` is free or absent, and the check-ins that only read.
      SELECT coalesce(array_agg(n ORDER BY n), '{}') AS at, coalesce(array_agg(names[n] ORDER BY n), '{}') AS names,
        array_agg(requests[n] ORDER BY n) AS requests INTO free
      FROM generate_series(done + 1, cardinality(names)) AS n
      WHERE CASE WHEN EXISTS (SELECT FROM lockattr.locks WHERE id = sha256(names[n]) FOR UPDATE SKIP LOCKED) THEN true
        WHEN NOT EXISTS (SELECT FROM lockattr.locks WHERE id = sha256(names[n])) THEN true
        ELSE starts_with(requests[n], 'exchange') AND lockattr.check_in(names[n], string_to_array(requests[n], E'\n'), asker,
          (SELECT life FROM lockattr.clients WHERE client = asker), lockattr.micros()) IS NOT NULL END;
      -- With an `exchange` among the requests, the client's tickets stay alive even if its own has to wait.
      served := lockattr.run_requests(asker, listens, free.names, free.requests || 'exchange'::text);
      answers := answers || array_fill('locked'::text, ARRAY[cardinality(names) - done]);
      FOR i IN 1 .. cardinality(free.at) LOOP answers[free.at[i]] := served.answers[i]; END LOOP;
      must_last := must_last OR served.must_last;
    EXCEPTION WHEN lock_not_available THEN NULL;
    END;
  END IF;
  -- If that pass failed, a row of another table is locked. Each request is then tried alone, to find those that need it.
  FOR i IN cardinality(answers) + 1 .. cardinality(names) LOOP
    setting := set_config('lock_timeout', '1ms', true);
    BEGIN
      served := lockattr.run_requests(asker, listens, names[i:i], requests[i:i]);
      answers[i] := served.answers[1];
      must_last := must_last OR served.must_last;
    EXCEPTION WHEN lock_not_available THEN answers[i] := 'locked';
    END;
  END LOOP;
  -- A commit that must outlast a crash waits for the disk, even if the role's setting says otherwise.
  IF NOT must_last THEN
    setting := set_config('synchronous_commit', 'off', true);
  ELSIF current_setting('synchronous_commit') IN ('off', 'local') THEN
    setting := set_config('synchronous_commit', 'on', true);
  END IF;
  -- A warning is the only sign that the wait for a standby was cancelled.
  IF current_setting('client_min_messages') = 'error' THEN setting := set_config('client_min_messages', 'warning', true); END IF;
  RETURN answers;
END $$;

-- Clears away some of what the dead have left, and waits for no row. True if there may be more.
CREATE OR REPLACE FUNCTION lockattr.sweep_expired() RETURNS boolean LANGUAGE plpgsql SET jit = off SET lock_timeout = '2s' SET row_security = off AS $$
DECLARE now bigint := lockattr.now(); gone integer; names bytea[]; answers text[];
BEGIN
  IF NOT pg_try_advisory_xact_lock(hashtext('lockattr sweep')) THEN RETURN false; END IF;
  DELETE FROM lockattr.clients WHERE client IN (SELECT client FROM lockattr.clients WHERE deadline <= now FOR UPDATE SKIP LOCKED);
  DELETE FROM lockattr.boards WHERE id IN (SELECT id FROM lockattr.boards WHERE due <= now FOR UPDATE SKIP LOCKED);
  DELETE FROM lockattr.locks WHERE id = ANY (ARRAY(
    SELECT id FROM lockattr.locks WHERE due <= now AND sole IS NOT NULL LIMIT 1000 FOR UPDATE SKIP LOCKED));
  GET DIAGNOSTICS gone = ROW_COUNT;
  names := ARRAY(SELECT key FROM lockattr.locks WHERE due <= now AND sole IS NULL LIMIT 200 FOR UPDATE SKIP LOCKED);
  -- Its rows are locked already, so all can be patient.
  answers := lockattr.run_batch(NULL, NULL, names, array_fill('tidy'::text, ARRAY[cardinality(names)]), cardinality(names));
  PERFORM set_config('synchronous_commit', 'off', true);
  RETURN gone = 1000 OR cardinality(array_remove(answers, 'locked')) = 200;
END $$;

-- They run with their caller's rights, so the tables' grants are all that guards them.
GRANT EXECUTE ON ALL FUNCTIONS IN SCHEMA lockattr TO PUBLIC;

-- Last, so that it tells of all the rest. Clients take the version from the first number in its body.
CREATE OR REPLACE FUNCTION lockattr.version() RETURNS integer LANGUAGE sql IMMUTABLE AS 'SELECT 4';
