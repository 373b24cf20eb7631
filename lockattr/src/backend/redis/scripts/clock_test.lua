-- For model_test.rs: put before the native script, it replaces the server's clock with the last argument, in ms,
-- and logs what is published. Clients listen if the argument before that says so.
local server, clock, listens = redis, tonumber(table.remove(ARGV)), tonumber(table.remove(ARGV))
for _, key in ipairs(KEYS) do
  if tonumber(server.call('hget', 'expiries', key) or 0) <= clock then server.call('del', key) end
end
local function fake(call, command, key, ...)
  local arguments = { ... }
  if command == 'time' then return { math.floor(clock / 1000), clock % 1000 * 1000 } end
  if command == 'pubsub' then return { '', listens } end
  if command == 'publish' then return server.call('rpush', 'published', key .. ' ' .. arguments[1]) end
  if command == 'pexpire' then return server.call('hset', 'expiries', key, clock + arguments[1]) end
  -- The script expects it to be rounded down.
  if command == 'pttl' and server.call('exists', key) == 1 then return server.call('hget', 'expiries', key) - clock - 1 end
  if command == 'set' then
    server.call('hset', 'expiries', key, clock + arguments[3])
    return server.call('set', key, arguments[1])
  end
  return call(command, key, ...)
end
local redis = {
  call = function(...) return fake(server.call, ...) end,
  pcall = function(...) return fake(server.pcall, ...) end,
}
