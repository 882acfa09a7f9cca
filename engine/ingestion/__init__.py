"""Parsing and validation of forecasts and observations from files and frames."""
