"""Selection of forecasts by job options, and their alignment with observations as arrays."""
