"""The hubscore command."""
