ALTER TABLE analyses ADD is_default BOOLEAN DEFAULT false NOT NULL;
ALTER TABLE jobs ADD displaced_at TIMESTAMP WITH TIME ZONE;
CREATE INDEX jobs_displaced ON jobs (displaced_at) WHERE displaced_at IS NOT NULL;

CREATE TABLE first_pushes (
    hub_id INTEGER NOT NULL,
    PRIMARY KEY (hub_id),
    FOREIGN KEY (hub_id) REFERENCES hubs (id) ON DELETE CASCADE
);
-- A hub that is in use has the analyses that its administrator wants.
INSERT INTO first_pushes SELECT hub_id FROM submissions UNION SELECT hub_id FROM analyses;

CREATE TABLE history (
    analysis_id INTEGER NOT NULL,
    round TEXT NOT NULL,
    revision INTEGER NOT NULL,
    version INTEGER NOT NULL,
    job_id UUID NOT NULL,
    finished_at TIMESTAMP WITH TIME ZONE NOT NULL,
    output_type TEXT NOT NULL,
    n_scored BIGINT NOT NULL,
    target_column TEXT,
    column_types JSON NOT NULL,
    rows JSON NOT NULL,
    PRIMARY KEY (analysis_id, round),
    FOREIGN KEY (analysis_id) REFERENCES analyses (id) ON DELETE CASCADE
);

CREATE TABLE revisions (
    hub_id INTEGER NOT NULL,
    revision INTEGER NOT NULL,
    made_at TIMESTAMP WITH TIME ZONE,
    observations_added INTEGER,
    observations_changed INTEGER,
    observations_removed INTEGER,
    PRIMARY KEY (hub_id, revision),
    FOREIGN KEY (hub_id) REFERENCES hubs (id) ON DELETE CASCADE
);
INSERT INTO revisions (hub_id, revision) SELECT id, generate_series(1, revision) FROM hubs;

CREATE TABLE predevals_files (
    job_id UUID NOT NULL,
    path TEXT NOT NULL,
    content BYTEA NOT NULL,
    PRIMARY KEY (job_id, path),
    FOREIGN KEY (job_id) REFERENCES jobs (id) ON DELETE CASCADE
);
