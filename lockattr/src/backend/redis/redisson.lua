-- Redisson's RLock: a hash with one field, the owner, whose value is its hold count.
--
-- KEYS: the lock, or for 'fence' its counter. ARGV: verb, then the verb's own.
local call, key, verb = redis.call, KEYS[1], ARGV[1]

-- ARGV: the least token to draw.
if verb == 'fence' then
  local drawn = call('incr', key)
  if drawn >= tonumber(ARGV[2]) then return drawn end
  call('set', key, ARGV[2])
  return tonumber(ARGV[2])
end

local function holds(token)
  local reply = redis.pcall('hexists', key, token)
  if type(reply) == 'table' and not reply.err:find('WRONGTYPE') then error(reply.err) end
  return reply == 1
end

-- {owner, ms left, limit}. The owner is '' unless the key has the shape of a lock.
local function holder()
  local owner = ''
  if redis.pcall('hlen', key) == 1 then
    local field, count = unpack(call('hgetall', key))
    local known = field:find('^%x+%-%x+%-%x+%-%x+%-%x+:%-?%d+$') or field:find('^lockattr1:')
    if known and count:find('^%d+$') then owner = field end
  end
  return { owner, call('pttl', key), 1 }
end

local function free(channel, sharded)
  call('del', key)
  redis.pcall(sharded == 'sharded' and redis.REDIS_VERSION_NUM and 'spublish' or 'publish', channel, '0')
  return 1
end

-- A renewal never shortens a lease, because it may arrive after a later one.
local function extend(ttl)
  return call('pexpire', key, math.max(call('pttl', key), ttl))
end

-- ARGV: token, ttl. The count is set, never raised, so that a resend is harmless.
if verb == 'acquire' then
  if call('pttl', key) ~= -2 and not holds(ARGV[2]) then return { 0, holder() } end
  call('hset', key, ARGV[2], '1')
  extend(ARGV[3])
  return { 1 }
end

-- ARGV: token, ttl.
if verb == 'renew' then return holds(ARGV[2]) and extend(ARGV[3]) or 0 end
if verb == 'release_in' then return holds(ARGV[2]) and call('pexpire', key, ARGV[3]) or 0 end

-- ARGV: channel, 'sharded' or '', token.
if verb == 'release' then return holds(ARGV[4]) and free(ARGV[2], ARGV[3]) or 0 end

local found = holder()
local exists, is_lock = found[2] ~= -2, found[1] ~= '' and found[2] >= 0
if verb == 'inspect' then return { 0, exists and { found } or {} } end
if verb == 'is_lock' then return is_lock and 1 or 0 end

-- ARGV: channel, 'sharded' or ''.
if verb == 'force' then return is_lock and free(ARGV[2], ARGV[3]) or exists and -1 or 0 end
return redis.error_reply('unknown verb')
