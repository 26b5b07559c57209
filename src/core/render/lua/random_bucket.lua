-- One throw for each attempt of a `proxy` step.
---@param handle userdata
function envoy_on_request(handle)
  handle:headers():replace("x-cutover-dice-0", tostring(math.random(0, 9999)))
  handle:headers():replace("x-cutover-dice-1", tostring(math.random(0, 9999)))
end
