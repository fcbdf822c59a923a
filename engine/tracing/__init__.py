"""The front end: runs a function on tracers. Each numpy call dispatches to a rule that adds IR."""
