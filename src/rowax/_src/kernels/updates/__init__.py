"""The optimizer's kernel: sum each touched row's gradient, and apply a formula to that row."""
