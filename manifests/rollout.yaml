# When you change the image, cutover moves the traffic to the new revision in steps, and rolls back if it is worse.
kind: Service
name: web
listen: 8080
health: {path: /healthz}
sticky: {cookie: web-version}
versions:
  main:
    image: registry.example.com/web:1.5.0
    port: 3000
    replicas: 3
rollout:
  steps:
    - {weight: 5, hold: 2m}
    - {weight: 50, hold: 5m, approve: true}
  analysis: {minRequests: 200, maxErrorIncrease: 0.5%}
  standby: 30m
