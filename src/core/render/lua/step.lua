-- Runs a `lua` step's script, and notes its result. A script that fails notes nothing.
assert(loadstring(settings.source, "=lua step"))()
local own, own_response = envoy_on_request, envoy_on_response
assert(own or own_response, "lua step: neither envoy_on_request nor envoy_on_response is defined")

---@param handle userdata
function envoy_on_request(handle)
  local result = own and own(handle)
  if result == nil then result = "ok" end
  handle:streamInfo():dynamicMetadata():set("cutover.said", settings.label, tostring(result))
end

if own_response then
  -- Left to itself, Envoy would pass on an answer that the script has failed to edit.
  ---@param handle userdata
  function envoy_on_response(handle)
    local has_run, why = pcall(own_response, handle)
    if has_run then return end
    handle:logErr(tostring(why))
    local headers, names = handle:headers(), {}
    for name in pairs(headers) do names[#names + 1] = name end
    for _, name in ipairs(names) do headers:remove(name) end
    headers:add(":status", "500")
    local stopped = handle:streamInfo():filterState():get("cutover.stopped")
    if stopped then headers:add("x-cutover-outcome", stopped) end
    handle:body(true):setBytes("")
  end
end
