"""Converts data files to batches of ids.

`files` finds, decompresses and decodes files. `labelled` detects and parses formats (CSV and TSV in
`delimited`), and `columns` selects the text and the label. A vocabulary or an id map converts words
or raw ids to table rows, and the batcher groups those into batches of a few fixed shapes.
"""
