"""Job options, API bodies and errors. Imports no other hubscore package."""
