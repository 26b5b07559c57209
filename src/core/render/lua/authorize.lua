-- Asks an authorizer, and notes "ok" only if it clearly allows the request.

---@param text string
---@return string
local function json(text)
  return '"' .. text:gsub('[%c"\\]', function(c) return ("\\u%04x"):format(c:byte()) end) .. '"'
end

---@param headers userdata
---@return table<string, string>
local function public(headers)
  local values = {}
  for name, value in pairs(headers) do
    if not (name:find("^:") or name:find("^x%-cutover%-") or name:find("^x%-envoy%-")) then
      values[name] = values[name] and values[name] .. (name == "cookie" and "; " or ",") .. value or value
    end
  end
  return values
end

---@param headers userdata
---@param client string
---@return string
local function opa_input(headers, client)
  local fields = {}
  for name, value in pairs(public(headers)) do
    fields[#fields + 1] = json(name) .. ":" .. json(value)
  end
  local path, query = headers:get(":path"):match("^([^?]*)%??(.*)$")
  return ('{"input":{"method":%s,"host":%s,"path":%s,"query":%s,"client":%s,"headers":{%s}}}'):format(
    json(headers:get(":method")), json(headers:get(":authority")), json(path), json(query), json(client),
    table.concat(fields, ","))
end

---@param handle userdata
function envoy_on_request(handle)
  local headers = handle:headers()
  local client = handle:streamInfo():downstreamRemoteAddress():match("^%[?(.-)%]?:%d+$")

  local question, body = { [":method"] = "POST", ["content-type"] = "application/json" }, nil
  if settings.opa == "true" then
    body = opa_input(headers, client)
  else
    question = public(headers)
    for name in ("connection content-length expect te transfer-encoding upgrade"):gmatch("%S+") do
      question[name] = nil
    end
    question[":method"] = "GET"
    question["x-forwarded-method"], question["x-forwarded-uri"] = headers:get(":method"), headers:get(":path")
  end
  question[":path"], question[":authority"] = settings.path, headers:get(":authority")
  question["x-cutover-to"], question["x-cutover-client"] = settings.relay, client

  local answer, text = handle:httpCall(settings.cluster, question, body,
    { timeout_ms = tonumber(settings.timeout_ms), send_xff = false })
  if not (answer[":status"]:find("^2") and (answer["x-cutover-outcome"] or ""):find(":ok$")) then return end
  -- OPA answers 200 for a rule that is false or undefined too. Only a result at the top counts.
  if settings.opa == "true" then
    -- Strings go first, as a brace in one would upset the count.
    local bare = (text or ""):gsub("\\.", "_"):gsub('"[^"]*"', function(word) return word == '"result"' and word or '""' end)
    local top = bare:sub(2):gsub("%b{}", "0"):gsub("%b[]", "0")
    if not ("," .. top):find(',%s*"result"%s*:%s*true%s*[,}]') then return end
  end

  for name in settings.copy:gmatch("%S+") do
    if answer[name] then handle:headers():replace(name, answer[name]) else handle:headers():remove(name) end
  end
  handle:streamInfo():dynamicMetadata():set("cutover.said", settings.label, "ok")
end
