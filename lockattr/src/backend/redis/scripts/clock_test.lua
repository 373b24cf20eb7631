-- For model_test.rs: put before the native script, it replaces the server's clock with the last argument,
-- and logs what is published. While the key `stall` exists, the next `pexpire` finds its time up.
local server, clock = redis, tonumber(table.remove(ARGV))
for _, key in ipairs(KEYS) do
  if tonumber(server.call('hget', 'expiries', key) or 0) <= clock then server.call('del', key) end
end
-- Once the script has read the time, it expects `pttl` to be rounded down.
local rounding = 0
local function fake(command, key, ...)
  local arguments = { ... }
  if command == 'time' then
    rounding = 1
    return { math.floor(clock / 1000), clock % 1000 * 1000 }
  end
  if command == 'pubsub' then return { '', 1 } end
  if command == 'publish' then return server.call('rpush', 'published', arguments[1]) end
  if command == 'pexpire' and server.call('del', 'stall') == 1 then return server.call('del', key) end
  if command == 'pexpire' then return server.call('hset', 'expiries', key, clock + arguments[1]) end
  if command == 'pttl' and server.call('exists', key) == 1 then
    return server.call('hget', 'expiries', key) - clock - rounding
  end
  if command == 'set' then
    server.call('hset', 'expiries', key, clock + arguments[3])
    return server.call('set', key, arguments[1])
  end
  return server.call(command, key, ...)
end
local redis = { call = fake, pcall = fake, error_reply = server.error_reply }
