# One port in front of two services. Only clients on a paid plan may call /api/. If the service `api` times out
# or is unavailable, the pipeline sends the request to `web` instead.
kind: Gateway
name: public
listen: 8080
maxBodySize: 4MiB
before: common
routes:
  - {prefix: /api/, rewrite: /, pipeline: api}
  - {path: /home, redirect: {path: /}}
  - {service: web}
---
kind: Pipeline
name: common
steps:
  - rateLimit: {requests: 200, per: 1s, by: address}
  - headers: {response: {set: {x-content-type-options: nosniff}}}
---
kind: Pipeline
name: api
steps:
  - name: check
    validate: {headers: {x-plan: [gold, silver]}}
    jumpIf: {invalid: guest}
  - name: members
    proxy: {service: api, timeout: 2s}
    jumpIf: {timeout: older, unavailable: older}
  - name: older
    proxy: {service: web}
  - name: guest
    respond: {status: 402, body: '{"error": "choose a plan"}'}
---
kind: Service
name: web
versions:
  v1: {image: registry.example.com/web:1.4.0}
---
kind: Service
name: api
versions:
  v1: {image: registry.example.com/api:2.0.0}
  v2: {image: registry.example.com/api:2.1.0}
default: v1
canary: {v2: 5}
