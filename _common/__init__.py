"""Private utilities that several packages share. They import no other package of bprop."""
