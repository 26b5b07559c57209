# A deploy script starts each version itself, and then gives the path of its socket to the API:
#   curl http://127.0.0.1:7530/backend/add -d version=v1 -d sock=/run/web/v1.sock -d latest=1
kind: Service
name: web
listen: 8080
health: {path: /healthz}
backendApi:
  listen: 127.0.0.1:7530
  socketDirs: [/run/web]
