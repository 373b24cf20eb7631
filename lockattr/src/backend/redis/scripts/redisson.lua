-- Redisson's RLock: a hash with one field, the owner, whose value is its hold count.
--
-- KEYS: the lock, or for 'fence' its counter. ARGV: verb, the lock's channel, 'sharded' or '', then
-- the verb's own. The replies are those of lock.lua. Spans are written with %.0f, since %d overflows on a 32-bit server.
local call, key, verb = redis.call, KEYS[1], ARGV[1]

-- ARGV: the least token to draw. As in fence.lua, the clock keeps tokens rising if the counter is
-- lost. Redisson only increments the counter, and Lua holds a number of this size exactly.
if verb == 'fence' then
  local time = call('time')
  local least = math.max(tonumber(time[1]) * 1000000 + tonumber(time[2]), tonumber(ARGV[4]))
  local drawn = call('incr', key)
  if drawn >= least then return drawn end
  call('set', key, string.format('%.0f', least))
  return least
end

local sharded = ARGV[3] == 'sharded' and redis.REDIS_VERSION_NUM

-- The field that has the token's id, if any. The turns that hand a key over share one id.
local function holds(token)
  local fields = redis.pcall('hlen', key)
  if type(fields) == 'table' and not fields.err:find('WRONGTYPE') then error(fields.err) end
  local owner = fields == 1 and call('hgetall', key)[1]
  return owner and owner:match('^[^,]*') == token:match('^[^,]*') and owner
end

-- {owner, ms left, limit, -1}. The owner is '' unless the key has the shape of a lock.
local function holder()
  local owner = ''
  if redis.pcall('hlen', key) == 1 then
    local fields = call('hgetall', key)
    local known = fields[1]:find('^%x+%-%x+%-%x+%-%x+%-%x+:%-?%d+$') or fields[1]:find('^lockattr%d:')
    if known and fields[2]:find('^%d+$') then owner = fields[1] end
  end
  return { owner, call('pttl', key), 1, -1 }
end

local function wake()
  redis.pcall(sharded and 'spublish' or 'publish', ARGV[2], '0')
  return 1
end

local function free()
  call('del', key)
  return wake()
end

-- A renewal never shortens a lease, because it may arrive after a later one.
local function extend(ttl)
  return call('pexpire', key, string.format('%.0f', math.max(call('pttl', key), tonumber(ttl))))
end

-- A renewal that is still on its way does not match a token with a zero before its serial.
local function kept(token)
  return (token:gsub('^%w+:%x+:', '%00'))
end

local function rename(from, to, span)
  -- First, because a server over maxmemory lets a script finish once it has written.
  call('pexpire', key, string.format('%.0f', tonumber(span) + 1000))
  call('hset', key, to, '1')
  if from ~= to then call('hdel', key, from) end
  return call('pexpire', key, span)
end

-- With `keep`, the key stays for that long. Waiters sleep for the time left that they last saw, and must see the new one.
local function release(token, keep)
  local owner = holds(token)
  if not owner then return 0 end
  return keep == '0' and free() or rename(owner, kept(token), keep) and wake()
end

-- ARGV: token, the time to keep it or its ttl, and the token that it takes over from.
if verb == 'transfer' then
  if holds(ARGV[4]) then return extend(ARGV[5]) end
  local owner = holds(ARGV[6]) or holds(kept(ARGV[6]))
  return owner and rename(owner, ARGV[4], ARGV[5]) and wake() or 0
end
if verb == 'release' then return release(ARGV[4], ARGV[5]) end
if verb == 'renew' then return holds(ARGV[4]) and extend(ARGV[5]) or 0 end

-- ARGV: the steps.
if verb == 'exchange' then
  local letters = ''
  for token, keep in ARGV[4]:gmatch('\nrelease (%S+) (%d+)') do letters = letters .. string.format('%d', release(token, keep)) end
  for token in ARGV[4]:gmatch('\nconfirm (%S+)') do
    local owner = holds(token)
    if owner then rename(owner, token, call('pttl', key) + 1) end
    letters = letters .. (owner and '1' or '0')
  end
  for token, ttl in ARGV[4]:gmatch('\nask (%S+) (%d+)') do
    local is_granted = call('pttl', key) == -2 or holds(token)
    if is_granted then
      -- Before the key exists, so that if it is refused, nothing is left that never expires.
      extend(ttl)
      -- The count is set, never raised, so that a resend is harmless.
      call('hset', key, token, '1')
      extend(ttl)
    end
    letters = letters .. (is_granted and 'g' or 'r')
  end
  local crowd = redis.pcall('pubsub', sharded and 'shardnumsub' or 'numsub', ARGV[2])[2] or 0
  return { letters, 0, crowd, -1, call('pttl', key) == -2 and { '', 0, 1, -1 } or holder() }
end

local found = holder()
local exists, is_lock = found[2] ~= -2, found[1] ~= '' and found[2] >= 0
if verb == 'inspect' then return { 0, exists and { found } or {}, {} } end
if verb == 'is_lock' then return is_lock and 1 or 0 end
-- ARGV: the one owner to remove, or ''.
if verb == 'force' and is_lock then return (ARGV[4] == '' or ARGV[4] == found[1]) and free() or 0 end
if verb == 'force' then return exists and -1 or 0 end
return redis.error_reply('unknown verb')
