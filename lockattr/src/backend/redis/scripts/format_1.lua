-- Between record.lua and lock.lua, for a `transfer` from a handle of format 1: brings its key into this format.
--
-- That release cannot renew a holder in this format, so every other holder must have ended too. Its waiters
-- lose their places, and poll the key as they do another library's lock.
do
  local lock = load(KEYS[1])
  local former, holders, is_there = ARGV[6], {}, false
  local function note(token, expiry, limit)
    local is_former = token == former or token:gsub('^(lockattr1:%x+:)0', '%1') == former
    is_there = is_there or is_former
    holders[#holders + 1] = { token, expiry, limit, has_ended = is_former or token:find('^lockattr1:%x+:0') }
  end
  local record = lock.text and lock.text:match('^lockattr1 (.-) | ')
  for token, expiry, limit in (record or ''):gmatch('(lockattr1:%S+) (%d+) (%d+)') do
    if expiry * MS > lock.now then note(token, expiry * MS, tonumber(limit)) end
  end
  if lock.text and lock.text:find('^lockattr1:') then note(lock.text, lock.now + (call('pttl', lock.key) + 1) * MS, 1) end

  if is_there then
    for _, holder in ipairs(holders) do
      if not holder.has_ended then return -1 end
    end
    widen(lock)
    for _, holder in ipairs(holders) do put(lock, holder[1], holder[2], holder[3], 0) end
    store(lock)
  end
end

