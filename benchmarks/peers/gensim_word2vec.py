"""gensim's skip-gram job on all cores, and its scoring of vector files. Prints JSON.

python gensim_word2vec.py train CORPUS VECTORS EPOCHS DIM WINDOW NEGATIVES
python gensim_word2vec.py score VECTORS
"""

import json
import os
import sys
import time

from gensim.models import KeyedVectors, Word2Vec
from gensim.test.utils import datapath


def train_vectors(corpus, vectors, *sizes):
    epochs, dim, window, negatives = map(int, sizes)
    model = Word2Vec(
        sg=1, vector_size=dim, window=window, negative=negatives, workers=os.cpu_count()
    )
    model.build_vocab(corpus_file=corpus)
    start = time.perf_counter()
    model.train(corpus_file=corpus, total_words=model.corpus_total_words, epochs=epochs)
    seconds = time.perf_counter() - start
    model.wv.save_word2vec_format(vectors)
    return {"seconds_per_epoch": seconds / epochs}


def score_vectors(vectors):
    loaded = KeyedVectors.load_word2vec_format(vectors)
    files = {"WordSim-353": "wordsim353.tsv", "SimLex-999": "simlex999.txt"}
    return {name: loaded.evaluate_word_pairs(datapath(x))[1][0] for name, x in files.items()}


if __name__ == "__main__":
    print(json.dumps({"train": train_vectors, "score": score_vectors}[sys.argv[1]](*sys.argv[2:])))
