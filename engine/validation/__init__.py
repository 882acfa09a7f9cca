"""Strict validation of submission and metadata files, with the checks and names of R's hubValidations."""
