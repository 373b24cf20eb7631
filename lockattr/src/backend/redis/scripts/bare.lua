-- The native lock, part 1 of 3: keys that hold a bare token, settled before the rest of the script
-- costs anything. docs/protocol.md gives the format and the reasons.
-- Numbers are written with %.0f, since %d overflows on a 32-bit server.
--
-- KEYS: the locks. ARGV: verb, wake-up channel prefix, 'sharded' or '', then the verb's own.
local call, verb, unpack = redis.call, ARGV[1], table.unpack or unpack

-- Each key has two arguments: a token, and the time to keep it or its ttl. The answer is 1 for each key
-- that the token holds. `statuses` lacks those that are left to lock.lua.
local statuses = {}
if verb == 'release' or verb == 'renew' then
  local values, free, settled = call('mget', unpack(KEYS)), {}, 0
  for i = 1, #KEYS do
    local token, span = ARGV[2 + 2 * i], ARGV[3 + 2 * i]
    if values[i] == token and verb == 'renew' then
      -- It writes even if the key has longer left, since a WAIT covers only its own connection's writes.
      call('pexpire', KEYS[i], string.format('%.0f', math.max(call('pttl', KEYS[i]) + 1, tonumber(span))))
      statuses[i], settled = 1, settled + 1
    elseif values[i] == token and span == '0' then
      free[#free + 1] = KEYS[i]
      statuses[i], settled = 1, settled + 1
    end
  end
  if free[1] then call('del', unpack(free)) end
  if settled == #KEYS then return statuses end
end

