-- The native lock. docs/protocol.md gives the format and the reasons.
--
-- KEYS: the lock. ARGV: verb, wake-up channel prefix, 'sharded' or '', then the verb's own.
local call, verb = redis.call, ARGV[1]

-- By far the most common request: one release, with nobody waiting.
if verb == 'release_all' and not KEYS[2] and redis.pcall('get', KEYS[1]) == ARGV[4] then
  return { call('del', KEYS[1]) }
end

local TOKEN, RECORD = 'lockattr1:', 'lockattr1 '

-- The two bulk verbs take many keys, and settle those that hold a bare token here, before the
-- rest of the script costs anything. They answer one status for each key.
local statuses, contended
if verb == 'release_all' or verb == 'renew_all' then
  local width = verb == 'release_all' and 1 or 2
  local values, free = call('mget', unpack(KEYS)), {}
  statuses = {}
  for i = 1, #KEYS do
    local value, at = values[i], 4 + (i - 1) * width
    statuses[i] = 0
    if value == ARGV[at] then
      statuses[i] = 1
      if width == 1 then
        free[#free + 1] = KEYS[i]
      else
        call('pexpire', KEYS[i], math.max(call('pttl', KEYS[i]), ARGV[at + 1]))
      end
    elseif value and value:sub(1, 10) == RECORD then
      contended = contended or {}
      contended[i] = at
    end
  end
  if free[1] then call('del', unpack(free)) end
  if not contended then return statuses end
end

-- How long a client's places in the queue outlive its last request, in ms.
local GRACE = 1500
-- Fields of a holder, and of a client with waiters.
local EXPIRY, LIMIT = 1, 2
local DEADLINE, STAMP, WAITERS, NEWEST = 1, 2, 3, 4

local time = call('time')
local now = time[1] * 1000 + math.floor(time[2] / 1000)

local function owner(token)
  local id, serial = token:match('^lockattr1:(%x+):(%d+)')
  return id, tonumber(serial)
end

-- Clients ------------------------------------------------------------------------------------
-- Most requests concern one client, so the others stay in `unread`, as text.

local function find_client(lock, id)
  local from = lock.unread:find(' @' .. id .. ' ', 1, true)
  if from then
    local _, to, deadline, stamp, waiters, newest = lock.unread:find('^ @%x+ (%d+) (%d+) (%d+) (%d+)', from)
    lock.clients[id] = { tonumber(deadline), stamp, tonumber(waiters), tonumber(newest) }
    lock.unread = lock.unread:sub(1, from - 1) .. lock.unread:sub(to + 1)
  end
  return lock.clients[id]
end

local function all_clients(lock)
  for id in lock.unread:gmatch('@(%x+)') do find_client(lock, id) end
  return lock.clients
end

-- The queue ---------------------------------------------------------------------------------
-- Lines of 'token ttl limit' follow the header, which is `room` bytes wide. Those from offset
-- `head` to `tail` are live. Joining and advancing touch only the ends; `queue` is set once a
-- step has needed all of it.

local function whole_queue(lock)
  if not lock.queue then
    lock.queue = lock.head < lock.tail and call('getrange', lock.key, lock.room + lock.head, '-1') or ''
    lock.head, lock.tail = 0, #lock.queue
  end
  return lock.queue
end

local function replace_queue(lock, queue)
  lock.queue, lock.head, lock.tail, lock.changed = queue, 0, #queue, true
end

local function first_waiter(lock)
  local text, from = lock.queue, lock.head + 1
  if not text then
    local at = lock.room + lock.head
    text, from = call('getrange', lock.key, at, at + 159), 1
    if not text:find('\n', 1, true) then text = call('getrange', lock.key, at, at + 447) end
  end
  local space = text:find(' ', from, true)
  local token, _, last, ttl, limit = text:sub(from, space - 1), text:find('^ (%d+) (%d+)\n', space)
  return token, tonumber(ttl), tonumber(limit), last - from + 1
end

local function find_waiter(lock, token)
  local id, serial = owner(token)
  local client = find_client(lock, id)
  -- Serials rise, so a new one needs no search.
  if client and serial <= client[NEWEST] then
    return whole_queue(lock):find(token .. ' ', lock.head + 1, true)
  end
end

local function count_out(lock, id)
  local client = find_client(lock, id)
  client[WAITERS] = client[WAITERS] - 1
  if client[WAITERS] == 0 then lock.clients[id] = nil end
  return client
end

-- Loading and storing -----------------------------------------------------------------------

-- Nil for a key that holds anything but our lock.
local function load(key)
  local start = redis.pcall('getrange', key, '0', '639')
  if type(start) == 'table' then
    if start.err:find('WRONGTYPE') then return nil end
    error(start.err)
  end
  local marker = start:sub(1, 10)
  if marker == RECORD then
    local room = start:find('\n', 1, true)
    while not room do
      local longer = call('getrange', key, '0', 4 * #start)
      if #longer == #start then return nil end
      start, room = longer, longer:find('\n', 1, true)
    end
    local head, tail, soonest, from = start:match('^lockattr1 (%d+) (%d+) (%d+)()')
    if not head then return nil end
    local split, holders = start:find(' | ', from, true), {}
    for token, expiry, limit in start:sub(from, split):gmatch(' ([^ ]+) (%d+) (%d+)') do
      holders[token] = { tonumber(expiry), tonumber(limit) }
    end
    return {
      key = key, exists = true, room = room, head = tonumber(head), tail = tonumber(tail), holders = holders,
      soonest = tonumber(soonest), clients = {}, unread = start:sub(split + 2, start:find(' .', split, true) - 1),
    }
  end
  local left = call('pttl', key)
  local lock = { key = key, exists = left ~= -2, head = 0, tail = 0, holders = {}, clients = {}, unread = '', queue = '' }
  if marker == TOKEN and left >= 0 then
    -- The clock has moved on since `now`, and `left` is rounded down.
    lock.holders[start] = { now + left + 1, 1 }
  elseif lock.exists then
    return nil
  end
  return lock
end

local function store(lock)
  if not lock.changed then return end
  local key, last, soonest = lock.key, now, now + GRACE
  local holders, clients = {}, {}
  if lock.unread ~= '' then last, soonest = now + GRACE, lock.soonest end
  for token, holder in pairs(lock.holders) do
    last = math.max(last, holder[EXPIRY])
    holders[#holders + 1] = string.format(' %s %d %d', token, holder[EXPIRY], holder[LIMIT])
  end
  for id, client in pairs(lock.clients) do
    last, soonest = math.max(last, client[DEADLINE]), math.min(soonest, client[DEADLINE])
    clients[#clients + 1] = string.format(' @%s %d %s %d %d', id, unpack(client))
  end
  if last == now then return call('del', key) end

  local function header(head, tail)
    return string.format('%s%d %d %d', RECORD, head, tail, soonest)
      .. table.concat(holders) .. ' |' .. lock.unread .. table.concat(clients) .. ' .'
  end
  local added, token, holder = lock.added or '', next(lock.holders)
  local is_bare = lock.unread == '' and not clients[1] and holder[LIMIT] == 1
  local is_tidy = not lock.queue and lock.head < math.max(lock.tail - lock.head, 8192)
  local patch = not is_bare and is_tidy and header(lock.head, lock.tail + #added)
  local value = is_bare and token
  if not is_bare and not (patch and #patch < lock.room) then
    local queue = whole_queue(lock):sub(lock.head + 1) .. added
    value = header(0, #queue) .. string.rep(' ', 48) .. '\n' .. queue
  end

  local left = string.format('%d', last - now)
  -- First, because a server over maxmemory lets a script finish once it has written.
  if lock.exists then call('pexpire', key, left) end
  if value then
    call('set', key, value, 'px', left)
  elseif call('setrange', key, '0', patch) < lock.room then
    -- `left` ran out inside `pexpire`, which then deletes. The patch alone would never expire.
    call('del', key)
  elseif lock.added then
    call('append', key, added)
  end
end

-- The state machine -------------------------------------------------------------------------

local function expire(lock)
  for token, holder in pairs(lock.holders) do
    if holder[EXPIRY] <= now then lock.holders[token], lock.changed = nil, true end
  end
  if not lock.soonest or lock.soonest > now then return end
  local died
  for id, client in pairs(all_clients(lock)) do
    if client[DEADLINE] <= now then lock.clients[id], died = nil, true end
  end
  if died then
    replace_queue(lock, (whole_queue(lock):gsub('lockattr1:(%x+):[^\n]*\n', function(id)
      if not lock.clients[id] then return '' end
    end)))
  end
end

local function occupancy(lock)
  local count, limit = 0, math.huge
  for _, holder in pairs(lock.holders) do
    count, limit = count + 1, math.min(limit, holder[LIMIT])
  end
  return count, limit
end

local sharded = ARGV[3] == 'sharded' and redis.REDIS_VERSION_NUM

local function listening(id)
  local reply = redis.pcall('pubsub', sharded and 'shardnumsub' or 'numsub', ARGV[2] .. id)
  return reply[2] and reply[2] > 0
end

-- Grants the lock to the waiters at the head, for as long as they fit.
local function advance(lock)
  local count, limit = occupancy(lock)
  while count < limit and lock.head < lock.tail do
    local token, ttl, wanted, length = first_waiter(lock)
    if count >= wanted then return end
    local id, serial = owner(token)
    local client = count_out(lock, id)
    -- A client that is not listening may be dead. It must claim the grant by its deadline.
    local expiry = listening(id) and now + ttl or math.min(now + ttl, client[DEADLINE])
    lock.holders[token], lock.head, lock.changed = { expiry, wanted }, lock.head + length, true
    count, limit = count + 1, math.min(limit, wanted)
    -- The lease is told as a span from the client's last request, on the client's own clock.
    lock.grants = lock.grants or {}
    lock.grants[#lock.grants + 1] = {
      token, ARGV[2] .. id, string.format('%d %s %d ', serial, client[STAMP], expiry - client[DEADLINE] + GRACE),
    }
  end
end

-- A grant is announced only once it is stored: a script that fails half-way is not undone.
local function commit(lock, asker)
  store(lock)
  for _, grant in ipairs(lock.grants or {}) do
    if grant[1] ~= asker then
      redis.pcall(sharded and 'spublish' or 'publish', grant[2], grant[3] .. lock.key)
    end
  end
end

local function check_in(lock, id, stamp)
  local client = find_client(lock, id)
  if client then client[DEADLINE], client[STAMP], lock.changed = now + GRACE, stamp, true end
  return client
end

-- Holders are reported as {token, ms left, limit}.
local function stranger(key)
  return { '', call('pttl', key), 1 }
end

local function first_to_expire(lock)
  local first = { '', 0, 1 }
  for token, holder in pairs(lock.holders) do
    local left = holder[EXPIRY] - now
    if first[1] == '' or left < first[2] then first = { token, left, holder[LIMIT] } end
  end
  return first
end

-- Verbs -------------------------------------------------------------------------------------

local function release(key, token)
  local lock = load(key)
  if not lock then return 0 end
  expire(lock)
  local held = lock.holders[token]
  local at = not held and find_waiter(lock, token)
  if held then
    lock.holders[token], lock.changed = nil, true
  elseif at then
    local queue = lock.queue
    replace_queue(lock, queue:sub(1, at - 1) .. queue:sub(queue:find('\n', at, true) + 1))
    count_out(lock, (owner(token)))
  end
  advance(lock)
  commit(lock)
  return held and 1 or 0
end

-- A renewal never shortens a lease, because it may arrive after a later one.
local function extend(lock, holder, ttl)
  holder[EXPIRY], lock.changed = math.max(holder[EXPIRY], now + ttl), true
end

local function renew(key, token, ttl, exactly)
  local lock = load(key)
  if not lock then return 0 end
  expire(lock)
  local holder = lock.holders[token]
  if holder and exactly then holder[EXPIRY] = now end
  if holder then extend(lock, holder, ttl) end
  advance(lock)
  commit(lock)
  return holder and 1 or 0
end

local key = KEYS[1]
if verb == 'release' then return release(key, ARGV[4]) end
if verb == 'renew' or verb == 'release_in' then return renew(key, ARGV[4], ARGV[5], verb == 'release_in') end
if contended then
  for i, at in pairs(contended) do
    statuses[i] = verb == 'release_all' and release(KEYS[i], ARGV[at]) or renew(KEYS[i], ARGV[at], ARGV[at + 1])
  end
  return statuses
end

local lock = load(key)

-- ARGV: token, ttl, limit, and the client's clock if it will wait.
-- Answers {1} for granted, {2, holder} for queued or {0, holder} for refused.
if verb == 'acquire' then
  if not lock then return { 0, stranger(key) } end
  local token, ttl, wanted, stamp = ARGV[4], ARGV[5], tonumber(ARGV[6]), ARGV[7]
  local id, serial = owner(token)
  if stamp then check_in(lock, id, stamp) end
  expire(lock)
  advance(lock)
  local count, limit = occupancy(lock)
  if lock.holders[token] or (lock.head == lock.tail and count < math.min(limit, wanted)) then
    lock.holders[token] = lock.holders[token] or { now, wanted }
    extend(lock, lock.holders[token], ttl)
    commit(lock, token)
    return { 1 }
  end
  if stamp and not find_waiter(lock, token) then
    local client = lock.clients[id] or { now + GRACE, stamp, 0, 0 }
    client[WAITERS], client[NEWEST] = client[WAITERS] + 1, math.max(client[NEWEST], serial)
    lock.clients[id], lock.added, lock.changed = client, token .. ' ' .. ttl .. ' ' .. ARGV[6] .. '\n', true
  end
  commit(lock)
  return { stamp and 2 or 0, first_to_expire(lock) }
end

-- ARGV: client id, its clock. Answers {its waiters, the serials it holds with, a holder}.
if verb == 'check_in' then
  if not lock then return { 0, {}, stranger(key) } end
  local client = check_in(lock, ARGV[4], ARGV[5])
  expire(lock)
  advance(lock)
  commit(lock)
  local holding = {}
  for token in pairs(lock.holders) do
    local id, serial = owner(token)
    if id == ARGV[4] then holding[#holding + 1] = serial end
  end
  return { client and client[WAITERS] or 0, holding, first_to_expire(lock) }
end

-- Answers {waiters, holders}, and writes nothing.
if verb == 'inspect' then
  if not lock then return { 0, { stranger(key) } } end
  expire(lock)
  local waiters, holders = 0, {}
  for _, client in pairs(all_clients(lock)) do waiters = waiters + client[WAITERS] end
  for token, holder in pairs(lock.holders) do
    holders[#holders + 1] = { token, holder[EXPIRY] - now, holder[LIMIT] }
  end
  return { waiters, holders }
end

-- Answers 1 if there was a holder, 0 if not, and -1 for a key that is not ours.
if verb == 'force' then
  if not lock then return -1 end
  expire(lock)
  local held = next(lock.holders)
  if held then lock.holders, lock.changed = {}, true end
  advance(lock)
  commit(lock)
  return held and 1 or 0
end

if verb == 'is_lock' then return lock and lock.exists and 1 or 0 end
return redis.error_reply('unknown verb')
