"""fastText with bigrams on IMDB, from the same files as rowax: TRAIN TEST TEMPORARY_DIRECTORY."""

import gzip
import json
import random
import sys
from pathlib import Path

import fasttext


def convert_dataset(source, target):
    """Tokenize and shuffle `source` into `target`, because fastText does neither."""
    text = gzip.decompress(Path(source).read_bytes()).lower().replace(b"<br />", b" ")
    for mark in b'.,;:!?()"':
        text = text.replace(b"%c" % mark, b" %c " % mark)
    lines = [b"__label__" + line for line in text.split(b"\n")[1:] if line]
    random.Random(0).shuffle(lines)
    target.write_bytes(b"\n".join(lines) + b"\n")
    return str(target)


train, test = (convert_dataset(sys.argv[n], Path(sys.argv[3]) / f"{n}.txt") for n in (1, 2))
model = fasttext.train_supervised(train, lr=0.5, wordNgrams=2, dim=10, thread=2, verbose=0)
print(json.dumps({"test_accuracy": model.test(test)[1]}))
