# Redis, a learner and workers on the random walk. docs/docker.md explains the profiles.
#   docker compose up --build --scale worker=4
#   docker compose run --rm create value walk --fresh
name: tdstream

x-tdstream: &tdstream
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 40s # time for a learner's last checkpoint, and a worker's last batch
  environment:
    TDSTREAM_URL: redis://redis:6379

x-redis: &redis
  image: redis:8
  restart: unless-stopped
  healthcheck:
    test: ["CMD-SHELL", "redis-cli ping | grep -q PONG"]
    interval: 2s
    start_period: 5m # a start replays the append-only file

x-node: &node
  <<: *redis
  profiles: [cluster]
  command: >
    redis-server --appendonly yes --appendfsync always --save "" --maxmemory-policy noeviction
    --cluster-enabled yes --cluster-require-full-coverage no

x-on-cluster: &on-cluster
  <<: *tdstream
  profiles: [cluster]
  networks: [cluster]
  environment:
    TDSTREAM_URL: redis://172.30.99.11:6379
    TDSTREAM_CLUSTER: "true"

services:
  redis:
    <<: *redis
    command: redis-server --appendonly yes --appendfsync always --save "" --maxmemory-policy noeviction
    ports: ["127.0.0.1:${REDIS_PORT:-6379}:6379"]
    volumes: ["redis:/data"]

  create:
    <<: *tdstream
    command: create specs/walk.toml
    restart: "no"
    depends_on: { redis: { condition: service_healthy } }

  learner:
    <<: *tdstream
    command: learn walk
    volumes: ["kernels:/home/tdstream/.cache"]
    depends_on: &created { create: { condition: service_completed_successfully } }

  worker:
    <<: *tdstream
    command: simulate walk --rate ${RATE:-10000}
    deploy: { replicas: 2 }
    depends_on: *created

  query:
    <<: *tdstream
    profiles: [query]
    command: serve specs/walk.toml --no-learner --host 0.0.0.0 --port 8000
    environment:
      TDSTREAM_URL: redis://redis:6379
      TDSTREAM_TOKEN: ${TDSTREAM_TOKEN:-} # a replica refuses to start without one
    ports: ["127.0.0.1:8000-8009:8000"]
    deploy: { replicas: 2 }
    depends_on: *created
    healthcheck:
      test: ["CMD", "python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/healthz')"]
      interval: 10s

  # Cluster nodes remember one another by address, so theirs are fixed.
  node1:
    <<: *node
    networks: { cluster: { ipv4_address: 172.30.99.11 } }
    volumes: ["node1:/data"]

  node2:
    <<: *node
    networks: { cluster: { ipv4_address: 172.30.99.12 } }
    volumes: ["node2:/data"]

  node3:
    <<: *node
    networks: { cluster: { ipv4_address: 172.30.99.13 } }
    volumes: ["node3:/data"]

  cluster-join:
    image: redis:8
    profiles: [cluster]
    networks: [cluster]
    command:
      - sh
      - -ec
      - |
        nodes="172.30.99.11:6379 172.30.99.12:6379 172.30.99.13:6379"
        if redis-cli -u redis://172.30.99.11:6379 cluster info | grep -q cluster_slots_assigned:0; then
          redis-cli --cluster create $$nodes --cluster-yes
        fi
        for node in $$nodes; do
          until redis-cli -u redis://$$node cluster info | grep -q cluster_state:ok; do sleep 0.2; done
        done
    depends_on:
      node1: { condition: service_healthy }
      node2: { condition: service_healthy }
      node3: { condition: service_healthy }

  cluster-create:
    <<: *on-cluster
    command: create specs/walk-sharded.toml
    restart: "no"
    depends_on: { cluster-join: { condition: service_completed_successfully } }

  cluster-learner:
    <<: *on-cluster
    command: learn walk
    volumes: ["kernels:/home/tdstream/.cache"]
    deploy: { replicas: 2 }
    depends_on: &cluster-created { cluster-create: { condition: service_completed_successfully } }

  cluster-worker:
    <<: *on-cluster
    command: simulate walk --rate ${RATE:-10000}
    deploy: { replicas: 4 }
    depends_on: *cluster-created

networks:
  cluster:
    internal: true
    ipam:
      config: [{ subnet: 172.30.99.0/24, ip_range: 172.30.99.128/25 }]

volumes:
  redis:
  kernels:
  node1:
  node2:
  node3:
