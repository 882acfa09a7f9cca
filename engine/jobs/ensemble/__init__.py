"""The ensemble job: each round's ensemble from the data available on its date, and a backtest over all rounds."""
