-- Draws a fencing token. KEYS: the counter.
-- The clock keeps tokens rising when a restart or a failover loses the counter, and the counter
-- keeps them rising when the clock steps back.
local time = redis.call('time')
local drawn = math.max(tonumber(time[1]) * 1000000 + tonumber(time[2]), (tonumber(redis.call('get', KEYS[1])) or 0) + 1)
-- Lua's own conversion to text would round a number this long.
redis.call('set', KEYS[1], string.format('%.0f', drawn))
return drawn
