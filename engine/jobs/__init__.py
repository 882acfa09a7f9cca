"""Job planning and execution, with one package per job kind."""
