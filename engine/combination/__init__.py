"""Methods for combining member forecasts into an ensemble forecast."""
