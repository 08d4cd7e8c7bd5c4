-- Sets of row positions, as sorted lists of half-open {start, stop} spans.

local function with_span(spans, start, stop)
  local merged, placed = {}, false
  for _, span in ipairs(spans) do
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

-- The parts of [start, stop) that no span covers.
local function gaps(spans, start, stop)
  local found = {}
  for _, span in ipairs(spans) do
    if span[1] >= stop then break end
    if span[1] > start then found[#found + 1] = {start, span[1]} end
    start = math.max(start, span[2])
  end
  if start < stop then found[#found + 1] = {start, stop} end
  return found
end

local function overlaps(spans, start, stop)
  for _, span in ipairs(spans) do
    if span[1] < stop and start < span[2] then return true end
  end
  return false
end
