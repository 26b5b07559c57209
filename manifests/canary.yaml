# Two versions side by side. To release v2, raise its canary weight, then make it the default and remove v1.
kind: Service
name: web
listen: 8080
container:
  port: 3000 # Leave this out if the application listens on the Unix socket at $CUTOVER_SOCKET.
  env: {LOG_LEVEL: info}
health: {path: /healthz}
versions:
  v1: {image: registry.example.com/web:1.4.0}
  v2: {image: registry.example.com/web:1.5.0}
default: v1
canary:
  v2: 5
