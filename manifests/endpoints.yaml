# Routes to servers that cutover does not run, such as systemd units. This needs no Docker.
kind: Service
name: web
listen: 8080
health: {path: /healthz}
versions:
  blue: {endpoints: ["127.0.0.1:3001"]}
  green: {endpoints: ["unix:/run/web/green.sock"]}
default: blue
