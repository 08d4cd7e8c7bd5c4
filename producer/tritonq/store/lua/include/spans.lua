-- Sets of row positions, as sorted lists of half-open {start, stop} spans.
local spans = {}

function spans.add(set, start, stop)
  local merged, placed = {}, false
  for _, span in ipairs(set) do
    if span[2] < start then
      merged[#merged + 1] = span
    elseif span[1] > stop then
      if not placed then merged[#merged + 1], placed = {start, stop}, true end
      merged[#merged + 1] = span
    else
      start, stop = math.min(start, span[1]), math.max(stop, span[2])
    end
  end
  if not placed then merged[#merged + 1] = {start, stop} end
  return merged
end

-- Returns the parts of [start, stop) that are not in the set.
function spans.gaps(set, start, stop)
  local gaps = {}
  for _, span in ipairs(set) do
    if span[1] >= stop then break end
    if span[1] > start then gaps[#gaps + 1] = {start, span[1]} end
    start = math.max(start, span[2])
  end
  if start < stop then gaps[#gaps + 1] = {start, stop} end
  return gaps
end

function spans.overlap(set, start, stop)
  for _, span in ipairs(set) do
    if span[1] < stop and start < span[2] then return true end
  end
  return false
end

return spans
