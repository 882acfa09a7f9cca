"""Scores of forecasts against observations. Lower is better."""
