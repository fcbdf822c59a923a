"""The numerical method. Its input is a function of float64 arrays and its analytic gradient.

`pipeline` runs the stages in order: `preconditions`, `probe` and `step_sizes`, `coverage`, and
`kinks`. A mismatch goes to `confirmation`, which uses `locate`, `false_positives` and `diagnosis`.
"""
