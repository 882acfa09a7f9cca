"""The hub data model: configuration, rounds, members, packed forecasts and observations."""
