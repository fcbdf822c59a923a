"""Training a machine on a table, given the name of its target column. `bprop train` calls this."""
