-- The native lock, part 1 of 3: keys that hold a bare token, settled before the rest of the script
-- costs anything. docs/protocol.md gives the format and the reasons.
--
-- KEYS: the locks. ARGV: verb, wake-up channel prefix, 'sharded' or '', then the verb's own.
--
-- Its hash must differ from those in `UNPREFIXED_RELEASES`, by which a client recognises an earlier release.
local call, verb = redis.call, ARGV[1]

-- By far the most common request: one release, with nobody waiting.
if verb == 'release_all' and not KEYS[2] and redis.pcall('get', KEYS[1]) == ARGV[4] then
  return { call('del', KEYS[1]) }
end

local TOKEN, RECORD, unpack = 'lockattr1:', 'lockattr1 ', table.unpack or unpack

-- For each key: 1 for a lock, 2 for other text, and 0 for none.
if verb == 'is_lock' then
  local verdicts = {}
  for i = 1, #KEYS do
    local marker = redis.pcall('getrange', KEYS[i], '0', '9') or ''
    verdicts[i] = (marker == TOKEN or marker == RECORD) and 1 or marker == '' and 0 or 2
  end
  return verdicts
end

-- These two verbs answer one status for each key. `contended` has those that are left to do.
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
        call('pexpire', KEYS[i], string.format('%d', math.max(call('pttl', KEYS[i]), tonumber(ARGV[at + 1]))))
      end
    elseif value and value:sub(1, 10) == RECORD then
      contended = contended or {}
      contended[#contended + 1] = { i, at }
    end
  end
  if free[1] then call('del', unpack(free)) end
  if not contended then return statuses end
end

