"""The `bprop` command. This package only parses arguments and prints results."""
