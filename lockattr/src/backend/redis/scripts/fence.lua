-- Draws a fencing token, after bare.lua and record.lua. KEYS: the counter, then the locks if they can be
-- on its shard. ARGV: the verb, then each lock's token. Answers {the token, 1 if all those locks are held}.
--
-- The clock keeps tokens rising when a restart or a failover loses the counter, and the counter
-- keeps them rising when the clock steps back.
local time = call('time')
local drawn = max(tonumber(time[1]) * 1000000 + tonumber(time[2]), (tonumber(call('get', KEYS[1])) or 0) + 1)
-- Lua's own conversion to text would round a number this long.
call('set', KEYS[1], format('%.0f', drawn))
for i = 2, #KEYS do
  local lock = load(KEYS[i])
  local _, expiry = find(lock, ARGV[i])
  if not expiry or expiry <= lock.now then return { drawn, 0 } end
end
return { drawn, KEYS[2] and 1 or 0 }
