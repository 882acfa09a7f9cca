"""HTML pages: the hub page, model pages and job reports."""
