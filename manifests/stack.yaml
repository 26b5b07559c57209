# Three services that start in order: a database, a web application that first runs its migration, and a worker.
kind: Service
name: db
protocol: tcp
strategy: recreate
versions:
  "17":
    image: postgres:17
    port: 5432
    network: shop
    aliases: [db]
    volumes: ["shop-data:/var/lib/postgresql/data"]
    stopSignal: SIGINT
    # This turns off password checks, so use it only to try things out.
    # In production, set POSTGRES_PASSWORD in an `envFile`.
    env: {POSTGRES_HOST_AUTH_METHOD: trust}
---
kind: Service
name: web
listen: 8080
dependsOn: [db]
health: {path: /healthz}
hooks:
  preStart: {command: ./manage migrate}
versions:
  main:
    image: registry.example.com/shop:2.1.0
    port: 3000
    replicas: 2
    network: shop
    resources: {cpus: 1, memory: 512MiB}
    env: {DATABASE_URL: "postgres://postgres@db/postgres"}
---
kind: Service
name: worker
protocol: none
dependsOn: [web]
versions:
  main:
    image: registry.example.com/shop:2.1.0
    command: ./manage work
    network: shop
    env: {DATABASE_URL: "postgres://postgres@db/postgres"}
