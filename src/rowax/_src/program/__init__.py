"""Saved programs: a model's init, step and predict functions, which run without its code.

`exporting` wraps the functions to take named arrays (`flat`), traces them with a symbolic batch
size (`feeds`), and writes each as StableHLO (`stablehlo`) with a `manifest` and any trained
weights. `loading` validates each batch against the manifest, and calls the StableHLO under `jit`.
"""
