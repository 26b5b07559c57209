# One release for a fleet of application hosts and ingress hosts.
# Start each host with `--label role=app` or `--label role=ingress`.
kind: Service
name: web
nodes: {role: app}
listen: 8080
health: {path: /healthz}
versionHeader: {from: 10.0.0.0/8} # the addresses of the ingress hosts, which may choose a version
versions:
  v1: {image: registry.example.com/web:1.4.0}
  v2: {image: registry.example.com/web:1.5.0}
default: v1
---
kind: Service
name: front
nodes: {role: ingress}
listen: 80
health: {path: /healthz}
warmup: 30s
versions:
  v1: {discover: {fleet: web}}
  v2: {discover: {fleet: web}}
default: v1
canary: {v2: 5}
