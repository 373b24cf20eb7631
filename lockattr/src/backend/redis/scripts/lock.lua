-- Part 3 of 3: the state machine, and the verbs.

local sharded = ARGV[3] == 'sharded' and redis.REDIS_VERSION_NUM
-- An ask looks at no more of the tickets before it.
local MAX_PASSED = 128

local function listeners(channel)
  return redis.pcall('pubsub', sharded and 'shardnumsub' or 'numsub', channel)[2] or 0
end

local function fits(lock, limit)
  return lock.count < min(lock.limit, limit)
end

-- An ask may pass the tickets of its own limit, up to their barrier, if it leaves room for all their callers.
-- Those with its own arrival are not in its way, or two such would block each other.
local function may_enter(lock, limit, arrival)
  if not fits(lock, limit) then return false end
  local earlier, promised = tickets(lock, min(limit, MAX_PASSED), arrival - 1), lock.count
  for _, ticket in ipairs(earlier) do
    if ticket.limit ~= limit or ticket.barrier <= arrival then return false end
    promised = promised + ticket.callers
  end
  return #earlier < MAX_PASSED and promised < min(lock.limit, limit)
end

-- Gives the first ticket its turn, stores the lock, and gives the first two tickets that are left.
local function commit(lock)
  local queue, message = tickets(lock, 2), nil
  local first = queue[1]
  local channel = first and ARGV[2] .. first.client:sub(11)
  if first and lock.count == 0 and first.limit == 1 and listeners(channel) > 0 then
    -- A client that listens is alive, so it is spared a request.
    put(lock, first.token, lock.now + first.ttl * MS, 1, lock.now)
    remove_ticket(lock, first)
    local rival_age = queue[2] and lock.now - queue[2].arrival or 0
    message = format('%s %s %.0f %.0f ', first.token:match(':%x+:(%d+)'), first.stamp, max(lock.now - first.asked, 0) * 10, max(rival_age, 0) * 10)
    table.remove(queue, 1)
  elseif first and (fits(lock, first.limit) or lock.is_kept) then
    -- The key waits for it to ask. Or a holder has ended, and it must learn for how long the key is kept.
    message = '0 0 0 0 '
  end
  store(lock)
  -- A grant is announced only once it is stored: a script that fails half-way is not undone.
  if message then redis.pcall(sharded and 'spublish' or 'publish', channel, message .. lock.key) end
  return queue
end

-- A server over maxmemory lets a script finish once it has written, and a holder must not depend on free memory.
local function allow_growth(lock)
  if lock.is_set then call('zrem', lock.key, '') else call('pexpire', lock.key, ms_until(lock, lock.expiry)) end
end

-- Puts `token` in the place of the holder `stored`.
local function replace(lock, stored, token, expiry, since)
  allow_growth(lock)
  put(lock, token, expiry, limit_of(lock, stored), since or since_of(lock, stored))
  if lock.is_set and stored ~= token then remove(lock, stored) end
  return true
end

-- A renewal that is still on its way does not match a token with a zero before its serial.
local function kept(token)
  return (token:gsub('^%w+:%x+:', '%00'))
end

-- A renewal never shortens a lease, because it may arrive after a later one.
local function renew(lock, token, ttl)
  local stored, expiry = find(lock, token)
  return stored and replace(lock, stored, stored, max(expiry, lock.now + ttl * MS))
end

-- With `keep`, the key stays for that long.
local function release(lock, token, keep)
  local stored = find(lock, token)
  if stored and keep ~= '0' then
    lock.is_kept = true
    return replace(lock, stored, kept(token), lock.now + keep * MS, stored ~= token and 0 or nil)
  end
  if stored then remove(lock, stored) end
  return stored
end

local function confirm(lock, token)
  local stored, expiry = find(lock, token)
  return stored and replace(lock, stored, token, expiry, 0)
end

local function transfer(lock, token, ttl, former)
  local stored = find(lock, kept(former)) or find(lock, former)
  if not stored then return renew(lock, token, ttl) end
  replace(lock, stored, token, lock.now + ttl * MS, 0)
  -- A shared holder's late ask can have stored `former` beside its kept entry, where a second transfer would find it.
  release(lock, former, '0')
  return true
end

-- Removes every holder, or only the one with exactly this token.
local function force(lock, only)
  if only ~= '' then return find(lock, only) == only and release(lock, only, '0') end
  local was_held = lock.first
  while lock.first do remove(lock, lock.first) end
  return was_held
end

local function one_step(lock, step, ...)
  if lock.is_foreign then return 0 end
  expire(lock)
  local is_done = step(lock, ...)
  commit(lock)
  return is_done and 1 or 0
end

-- Holders and waiters are reported as {token, ms left, limit, ms held or -1}.
local function describe(lock, token, expiry)
  local since = since_of(lock, token)
  return { token, math.floor((expiry - lock.now) / MS), limit_of(lock, token), since > 0 and math.floor((lock.now - since) / MS) or -1 }
end

-- Of any format.
local function is_lock(lock)
  return lock.is_set or (lock.text or ''):find('^lockattr%d[: ]%x')
end

-- Data is never shown. The first token in a lock of another format is.
local function stranger(lock)
  local left = call('pttl', lock.key)
  return { left >= 0 and is_lock(lock) and lock.text:match('lockattr%d:%x+:%d%S*') or '', left, 1, -1 }
end

-- Answers each ask with a letter: granted, queued or refused. Gives the new ticket too.
local function ask_each(lock, client, steps, former)
  local stamp, callers, head_start, barrier = steps:match('\nqueue (%d+) (%d+) (%d+) (%w+)')
  local function ago(micros) return lock.now - math.floor(micros / 10) end
  local letters, ticket = '', nil
  for token, ttl, limit, age, after in steps:gmatch('\nask (%S+) (%d+) (%d+) (%d+)()') do
    ttl, limit = tonumber(ttl), tonumber(limit)
    -- A request that was slow on its way must not move a ticket back.
    local arrival = min(ago(age), former and former.token == token and former.arrival or lock.now)
    local rank = letters == '' and stamp and min(arrival, ago(age + head_start)) or arrival
    -- Callers who have no ask in this request need a ticket, or rivals would pass them.
    local holds_place = stamp and after > #steps and letters ~= '' and tonumber(callers) > #letters + 1
    local letter = 'g'
    if ticket or lock.is_foreign then
      letter = 'r'
    elseif renew(lock, token, ttl) then
      letter = 'g'
    elseif not holds_place and may_enter(lock, limit, rank) then
      put(lock, token, lock.now + ttl * MS, limit, lock.now)
    elseif stamp then
      letter, ticket = 'q', {
        token = token, client = client, ttl = ttl, limit = limit, arrival = arrival, stamp = stamp,
        callers = max(callers - #letters, 1), barrier = barrier == 'none' and BAND or max(ago(barrier), arrival),
      }
      add_ticket(lock, ticket)
    else
      letter = 'r'
    end
    letters = letters .. letter
  end
  return letters, ticket
end

-- `steps` has a line for each. Answers {a letter for each, the oldest rival ticket's age in µs, the clients
-- ahead, the ms left to the first ticket if it is a rival's or else -1, a holder}.
local function exchange(lock, client, steps)
  expire(lock)
  local letters, own = '', ticket_of(lock, client)
  local drops_ticket = steps:find('\nqueue ', 1, true)
  for token, keep in steps:gmatch('\nrelease (%S+) (%d+)') do
    letters = letters .. (release(lock, token, keep) and '1' or '0')
    drops_ticket = drops_ticket or (own and own.token == token)
  end
  local confirmed = steps:match('\nconfirm (%S+)')
  if confirmed then letters = letters .. (confirm(lock, confirmed) and '1' or '0') end
  if own and drops_ticket then remove_ticket(lock, own) end
  local answers, ticket = ask_each(lock, client, steps, own)

  local queue = commit(lock)
  local is_first = queue[1] and queue[1].client == client
  local rival = queue[is_first and 2 or 1]
  local ahead = ticket and not is_first and call('zcount', lock.key, QUEUE, QUEUE + ticket.arrival - 1) or 0
  if ARGV[5] ~= '' then ahead = listeners(ARGV[5] .. lock.key) end
  local holder = lock.is_foreign and stranger(lock) or lock.first and describe(lock, lock.first, lock.expiry)
  return {
    letters .. answers, rival and max(lock.now - rival.arrival, 0) * 10 or 0, ahead,
    rival and not is_first and math.floor((rival.asked + GRACE - lock.now) / MS) or -1, holder or { '', 0, 1, -1 },
  }
end

-- Answers {waiters, holders, the first 100 tickets}, and writes nothing.
local function inspect(lock)
  if lock.is_foreign then return { 0, { stranger(lock) }, {} } end
  local waiters, holders, queue = 0, {}, {}
  local entries = lock.is_set and range(lock, EXPIRY + lock.now + 1, LIMIT - 1, -1) or { lock.first, lock.expiry }
  for i = 1, #entries, 2 do holders[#holders + 1] = describe(lock, entries[i], entries[i + 1]) end
  for _, ticket in ipairs(tickets(lock, -1)) do
    if lock.now < ticket.asked + GRACE then
      waiters = waiters + ticket.callers
      if #queue < 100 then queue[#queue + 1] = { ticket.token, 0, ticket.limit, -1 } end
    end
  end
  return { waiters, holders, queue }
end

if verb == 'inspect' then return inspect(load(KEYS[1])) end
-- ARGV: token, ttl, and the token that it takes over from.
if verb == 'transfer' then return one_step(load(KEYS[1]), transfer, ARGV[4], ARGV[5], ARGV[6]) end
-- ARGV: a token or ''. Answers 1 if there was such a holder, 0 if not, and -1 for a key that is not a lock.
if verb == 'force' then
  local lock = load(KEYS[1])
  if not lock.is_foreign then return one_step(lock, force, ARGV[4]) end
  if not is_lock(lock) then return -1 end
  return (ARGV[4] == '' or ARGV[4] == lock.text) and call('del', lock.key) or 0
end

-- The other verbs answer with a value for each key.
for i = 1, #KEYS do
  local lock = not statuses[i] and load(KEYS[i])
  if not lock then
    -- bare.lua has settled it.
  elseif i > 1 and not lock.exists then
    -- Behind a proxy it may be on another shard, so the client sends its request again alone.
    statuses[i] = 0
  elseif verb == 'exchange' then
    -- ARGV: client id, the prefix of the keys' own channels or '', a word by which requests are merged, then each key's steps.
    statuses[i] = exchange(lock, 'lockattr2:' .. ARGV[4], ARGV[6 + i])
  elseif verb == 'is_lock' then
    statuses[i] = is_lock(lock) and 1 or lock.exists and 2 or 0
  else
    statuses[i] = one_step(lock, verb == 'renew' and renew or release, ARGV[2 + 2 * i], ARGV[3 + 2 * i])
  end
end
return statuses
