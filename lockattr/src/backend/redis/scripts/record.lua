-- Part 2 of 3: reading and writing one lock. It is a bare token, or a sorted set with a band of
-- scores for each kind of entry. Times are in ticks of 10 µs, so that every score is an exact integer.
local format, min, max = string.format, math.min, math.max
local MS, BAND = 100, 1000000000000000
-- A holder has an entry in each of the first three, and a ticket in each of the others.
local EXPIRY, LIMIT, SINCE, QUEUE, ARRIVAL, DEADLINE = 0, BAND, 2 * BAND, 3 * BAND, 4 * BAND, 5 * BAND
-- GRACE_MS, which the library puts before this part, is how long a ticket outlives its client's last request.
local GRACE = GRACE_MS * MS

-- At most `count` entries with scores from `low` to `high`, as a list of members and scores.
local function range(lock, low, high, count)
  return call('zrange', lock.key, low, high, 'byscore', 'limit', '0', count, 'withscores')
end

-- Some servers would write a large number with an exponent, which only a score may have.
local function ms_until(lock, time)
  return format('%.0f', math.ceil((time - lock.now) / MS))
end

local function id_of(token)
  return token:match('^[^,]*')
end

-- Holders -------------------------------------------------------------------------------------
-- `count` and `limit`, the least of theirs, sum them up. `first` expires first, at `expiry`.

local function sum_up(lock, entries)
  entries = entries or call('zrange', lock.key, '0', '1', 'withscores')
  local first, second = tonumber(entries[2]), tonumber(entries[4])
  if not first or first >= LIMIT then
    lock.count, lock.limit, lock.first, lock.expiry = 0, BAND, nil, nil
  elseif second >= LIMIT then
    lock.count, lock.limit, lock.first, lock.expiry = 1, second - LIMIT, entries[1], first
  else
    lock.count, lock.first, lock.expiry = call('zcount', lock.key, EXPIRY, LIMIT - 1), entries[1], first
    lock.limit = range(lock, LIMIT, SINCE - 1, 1)[2] - LIMIT
  end
end

local function add_holder(lock, token, expiry, limit, since)
  call('zadd', lock.key, EXPIRY + expiry, token, LIMIT + limit, token .. ' limit', SINCE + since, token .. ' since')
end

-- Turns a bare token into a set.
local function widen(lock)
  if lock.is_set then return end
  if lock.exists then
    -- A script is not undone, so the token goes only if nothing but its type stops a ZADD.
    local refusal = redis.pcall('zadd', lock.key, 0, 'lockattr2')
    if type(refusal) == 'table' and not refusal.err:find('WRONGTYPE') then error(refusal.err, 0) end
    call('del', lock.key)
  end
  if lock.first then
    add_holder(lock, lock.first, lock.expiry, 1, 0)
    call('pexpire', lock.key, ms_until(lock, lock.expiry))
  end
  lock.is_set = true
end

-- Adds a holder, or changes one. `since` is 0 where only the token tells that.
local function put(lock, token, expiry, limit, since)
  lock.changed = true
  if limit == 1 then
    if lock.is_set then add_holder(lock, token, expiry, 1, since) end
    lock.count, lock.limit, lock.first, lock.expiry = 1, 1, token, expiry
    return
  end
  widen(lock)
  add_holder(lock, token, expiry, limit, since)
  sum_up(lock)
end

local function remove(lock, token)
  lock.changed = true
  if lock.is_set then call('zrem', lock.key, token, token .. ' limit', token .. ' since') end
  if lock.count > 1 then return sum_up(lock) end
  -- An exclusive holder that has been replaced is no longer the `first`.
  if token == lock.first then sum_up(lock, {}) end
end

-- The holder's stored token, and its expiry. An exclusive holder matches the token of any of its turns.
local function find(lock, token)
  if lock.count == 1 and id_of(lock.first) == id_of(token) then return lock.first, lock.expiry end
  local expiry = lock.count > 1 and call('zscore', lock.key, token)
  if expiry then return token, tonumber(expiry) end
end

local function limit_of(lock, token)
  return lock.count == 1 and lock.limit or call('zscore', lock.key, token .. ' limit') - LIMIT
end

local function since_of(lock, token)
  return lock.is_set and call('zscore', lock.key, token .. ' since') - SINCE or 0
end

-- Tickets -------------------------------------------------------------------------------------
-- The entry in QUEUE has all that a ticket says. Two more, named after its client, find it by its
-- arrival and end it by its deadline.

local function parse_ticket(entry, score)
  local token, ttl, limit, callers, barrier, stamp, asked = entry:match('^(%S+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+)')
  return {
    entry = entry, token = token, client = token:match('^lockattr2:%x+'), arrival = score - QUEUE, ttl = tonumber(ttl),
    limit = tonumber(limit), callers = tonumber(callers), barrier = tonumber(barrier), stamp = stamp, asked = tonumber(asked),
  }
end

-- The first `count` that arrived no later than `latest`.
local function tickets(lock, count, latest)
  local found, entries = {}, lock.is_set and range(lock, QUEUE, QUEUE + (latest or BAND - 1), count) or {}
  for i = 1, #entries, 2 do found[#found + 1] = parse_ticket(entries[i], entries[i + 1]) end
  return found
end

local function ticket_of(lock, client)
  local score = lock.is_set and call('zscore', lock.key, client .. ' arrival')
  if not score then return end
  score = score - ARRIVAL + QUEUE
  local entries = range(lock, score, score, -1)
  for i = 1, #entries, 2 do
    if entries[i]:sub(1, #client + 1) == client .. ':' then return parse_ticket(entries[i], score) end
  end
end

local function add_ticket(lock, t)
  widen(lock)
  local entry = format('%s %.0f %.0f %.0f %.0f %s %.0f', t.token, t.ttl, t.limit, t.callers, t.barrier, t.stamp, lock.now)
  call('zadd', lock.key, QUEUE + t.arrival, entry, ARRIVAL + t.arrival, t.client .. ' arrival', DEADLINE + lock.now + GRACE, t.client .. ' deadline')
  lock.changed = true
end

local function remove_ticket(lock, ticket)
  call('zrem', lock.key, ticket.entry, ticket.client .. ' arrival', ticket.client .. ' deadline')
  lock.changed = true
end

-- Loading and storing -------------------------------------------------------------------------

-- `is_foreign` marks a key that holds anything but a lock of this format. `text` is a string's value.
local function load(key)
  local lock = { key = key, text = call('mget', key)[1], count = 0, limit = BAND }
  local left = lock.text and call('pttl', key)
  -- After PTTL, so that an expiry made of the two is never too early.
  local time = call('time')
  lock.now = time[1] * 100000 + math.floor(time[2] / 10)
  if lock.text then
    lock.exists, lock.is_foreign = true, left < 0 or not lock.text:find('^lockattr2:%x+:%d')
    if not lock.is_foreign then lock.count, lock.limit, lock.first, lock.expiry = 1, 1, lock.text, lock.now + (left + 1) * MS end
    return lock
  end
  local entries = redis.pcall('zrange', key, '0', '1', 'withscores')
  if entries.err and not entries.err:find('WRONGTYPE') then error(entries.err, 0) end
  lock.exists = entries.err or entries[1]
  lock.is_set = entries[3] and entries[1]:find('^lockattr%d:%x+:%d')
  lock.is_foreign = lock.exists and not lock.is_set
  if lock.is_set then sum_up(lock, entries) end
  return lock
end

local function expire(lock)
  while lock.first and lock.expiry <= lock.now do remove(lock, lock.first) end
  local dead = lock.is_set and range(lock, DEADLINE, DEADLINE + lock.now, -1) or {}
  for i = 1, #dead, 2 do remove_ticket(lock, ticket_of(lock, dead[i]:match('^%S+'))) end
end

-- The key ends with its last holder or ticket. No ticket has more than GRACE left.
local function store(lock)
  if not lock.changed then return end
  local last = lock.expiry or 0
  if lock.count > 1 then
    last = tonumber(call('zrange', lock.key, LIMIT - 1, EXPIRY, 'byscore', 'rev', 'limit', 0, 1, 'withscores')[2])
  end
  if lock.is_set and last < lock.now + GRACE then
    last = max(last, (call('zrange', lock.key, -1, -1, 'withscores')[2] or 0) - DEADLINE)
  end
  if last <= lock.now then return call('del', lock.key) end
  if lock.is_set then return call('pexpire', lock.key, ms_until(lock, last)) end
  call('set', lock.key, lock.first, 'px', ms_until(lock, last))
end

