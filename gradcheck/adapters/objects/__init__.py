"""The adapter for objects that have a forward and a backward method."""
