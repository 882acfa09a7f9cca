"""Generation of the files that the hubverse's predevals dashboard reads."""
