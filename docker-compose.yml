name: hubscore

x-settings: &settings
  HUBSCORE_DATABASE_URL: postgresql://hubscore@db/hubscore
  # Apart from the URL, so that no character in it needs escaping.
  PGPASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
  # Each is passed on from .env or the shell, if it is set there.
  HUBSCORE_ANALYSIS_DELAY_SECONDS:
  HUBSCORE_CACHE_BYTES:
  HUBSCORE_CLIENT_STALL_SECONDS:
  HUBSCORE_LOG_LEVEL:
  HUBSCORE_MAX_BODY_BYTES:
  HUBSCORE_MAX_JOB_BYTES:
  HUBSCORE_MAX_JOB_SECONDS:
  HUBSCORE_MAX_QUEUED_JOBS:
  HUBSCORE_MAX_REQUEST_SECONDS:
  HUBSCORE_MAX_RESULT_ROWS:
  HUBSCORE_MAX_UPLOAD_ROWS:
  HUBSCORE_MAX_WAIT_SECONDS:
  HUBSCORE_PART_BYTES:
  HUBSCORE_PART_SECONDS:
  HUBSCORE_PUBLIC_URL:
  HUBSCORE_REQUEST_BYTES:
  HUBSCORE_STALL_SECONDS:
  HUBSCORE_THREADS:

x-service: &service
  build: .
  init: true
  restart: unless-stopped
  stop_grace_period: 40s
  depends_on:
    migrate:
      condition: service_completed_successfully

services:
  db:
    image: postgres:17
    command: [postgres, -c, shared_buffers=256MB, -c, max_wal_size=2GB]
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: hubscore
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set POSTGRES_PASSWORD}
    volumes:
      - database:/var/lib/postgresql/data
    healthcheck:
      # Over TCP, since the server that first sets up the volume answers on its socket alone.
      test: [CMD, pg_isready, --host, 127.0.0.1, --username, hubscore]
      interval: 3s
      retries: 20

  migrate:
    build: .
    command: [hubscore, migrate]
    environment: *settings
    depends_on:
      db:
        condition: service_healthy

  api:
    <<: *service
    command: [hubscore, serve, --host, 0.0.0.0, --port, "8000", --workers, "0"]
    environment:
      <<: *settings
      HUBSCORE_ADMIN_TOKEN: ${HUBSCORE_ADMIN_TOKEN:?set HUBSCORE_ADMIN_TOKEN}
    ports:
      - ${HUBSCORE_LISTEN:-127.0.0.1:8000}:8000
    healthcheck:
      test: [CMD, python, -c, "import urllib.request as r; r.urlopen('http://127.0.0.1:8000/readyz')"]
      interval: 10s
      start_period: 30s

  worker:
    <<: *service
    command: [hubscore, worker]
    environment:
      <<: *settings
      HUBSCORE_ALIVE_FILE: /tmp/alive
    deploy:
      replicas: ${HUBSCORE_WORKERS:-2}
    healthcheck:
      test: [CMD-SHELL, 'test -n "$$(find "$$HUBSCORE_ALIVE_FILE" -mmin -1)"']
      interval: 10s
      start_period: 30s

volumes:
  database:
