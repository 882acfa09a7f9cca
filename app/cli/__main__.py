"""Entry point for `python -m hubscore.app.cli`, which `serve` uses to start workers."""

from hubscore.app.cli.main import main

main()
