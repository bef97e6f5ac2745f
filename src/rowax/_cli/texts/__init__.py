"""Shared code of the text classifiers.

`datasets.py` reads and batches labelled texts, and `nets.py` defines a net's interface.
`classifier.py` combines them to train and predict. `pretrained.py` reads the weights for `--init`.
"""
