CREATE TABLE checkouts (
    hub_id integer PRIMARY KEY REFERENCES hubs ON DELETE CASCADE,
    repository text,
    commit json
);

CREATE TABLE pushes (
    hub_id integer REFERENCES hubs ON DELETE CASCADE,
    id text,
    config json NOT NULL,
    used_at timestamptz NOT NULL DEFAULT now(),
    PRIMARY KEY (hub_id, id)
);

-- Unlogged: after a crash of Postgres, the client sends these files again.
CREATE UNLOGGED TABLE staged_files (
    hub_id integer,
    push_id text,
    path text,
    sha256 text,
    record text NOT NULL,
    data bytea,
    is_applied boolean NOT NULL DEFAULT false,
    PRIMARY KEY (hub_id, push_id, path, sha256),
    FOREIGN KEY (hub_id, push_id) REFERENCES pushes ON DELETE CASCADE
);
ALTER TABLE staged_files ALTER data SET STORAGE EXTERNAL;
