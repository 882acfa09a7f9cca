"""Charts, tables and text built from job results, for the HTML pages and for notebooks."""
