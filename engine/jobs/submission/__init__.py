"""The week's file: ensembles of one round, made to follow the hub's rules and its published ensemble."""
