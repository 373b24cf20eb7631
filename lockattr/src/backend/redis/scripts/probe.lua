-- Tries each command that the locks need, and answers with the names of those that are refused.
-- KEYS: a key of its own, or none to prove only that scripts run. ARGV: 'native' or 'redisson'.
local key, refused = KEYS[1], {}
if not key then return '' end

local function try(name, ...)
  local reply = redis.pcall(name, ...)
  if type(reply) ~= 'table' or not reply.err or reply.err:find('WRONGTYPE') then return true end
  -- The server's state is at fault, and not the user's rights.
  for _, state in ipairs({ 'READONLY', 'OOM', 'MISCONF', 'NOREPLICAS' }) do
    if reply.err:find(state) then error(reply.err, 0) end
  end
  refused[#refused + 1] = name:upper()
end

-- Nothing is written that would not expire.
local expires = try('pexpire', key, '1000')
if ARGV[1] == 'native' then
  if expires and try('zadd', key, 0, 'probe') then try('pexpire', key, '1000') end
  try('zrange', key, 0, 0)
  try('zscore', key, 'probe')
  try('zcount', key, 0, 0)
  try('zrem', key, 'probe')
  try('set', key, 'probe', 'px', '1000')
  try('get', key)
  try('mget', key)
  try('time')
else
  if expires and try('hset', key, 'probe', '1') then try('pexpire', key, '1000') end
  try('hlen', key)
  try('hgetall', key)
  try('hdel', key, 'probe')
end
try('pttl', key)
try('del', key)
return table.concat(refused, ', ')
