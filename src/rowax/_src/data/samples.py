"""Sample datasets: synthetic reviews, and the IMDB download."""

import os
import re
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa

from rowax._src import atomic
from rowax._src.data.examples import Examples

IMDB_URL = "https://ai.stanford.edu/~amaas/data/sentiment/aclImdb_v1.tar.gz"
IMDB_SHA256 = "c40f74a18d3b61f90feba1e17730e0d38e8b97c05fde7008942e91923d1658fe"

_ARCHIVE, _TIMEOUT_S = "aclImdb_v1.tar.gz", 30
_IMDB_REVIEW = re.compile(r"aclImdb/(train|test)/(neg|pos)/(\d+)_\d+\.txt")
_SUBJECTS = "film movie plot story acting cast script ending music dialogue direction pace"
_DEGREES = "really quite simply rather truly often"
_OPINIONS = {
    "negative": "bad awful terrible boring dull poor weak horrible tedious disappointing worst",
    "positive": "good great wonderful excellent brilliant fine moving superb amazing lovely best",
}


def synthetic_reviews(count: int = 2000, *, seed: int = 0) -> Examples:
    """Generate film reviews, alternately "negative" and "positive", with 5% contrary sentences."""
    rng, classes = np.random.default_rng(seed), list(_OPINIONS)

    def make_sentence(label: int) -> str:
        opinions = _OPINIONS[classes[label ^ (rng.random() < 0.05)]]
        choices = (words.split() for words in (_SUBJECTS, _DEGREES, opinions))
        return "The {} is {} {}.".format(*(words[rng.integers(len(words))] for words in choices))

    labels = [index % 2 for index in range(count)]
    texts = [" ".join(make_sentence(label) for _ in range(rng.integers(1, 8))) for label in labels]
    return Examples.of(texts, [classes[label] for label in labels], "the synthetic sample")


def download_imdb(*, url: str | None = None, sha256: str = IMDB_SHA256) -> tuple[Path, Path]:
    """Return the training and test files of the Large Movie Review Dataset, for `read_labelled`.

    The first call downloads 84 MB from `url` (by default `$ROWAX_IMDB_URL`, else the authors'
    site), which may also be the path of a copy, and checks its hash. The files stay in
    `$ROWAX_DATA_DIR`, else in the user's cache directory. Negative reviews have the label 0 and
    come first; positive ones have 1.

    The authors ask that you cite Maas, Daly, Pham, Huang, Ng and Potts, "Learning Word Vectors
    for Sentiment Analysis", ACL 2011.
    """
    import pooch
    import pyarrow.parquet

    cache = Path(os.environ.get("ROWAX_DATA_DIR") or pooch.os_cache("rowax"))
    paths = {split: cache / f"imdb-v1-{sha256[:12]}-{split}.parquet" for split in ("train", "test")}
    if not all(path.is_file() for path in paths.values()):
        url = url or os.environ.get("ROWAX_IMDB_URL") or IMDB_URL
        if url.startswith("file:"):
            from urllib import parse, request

            url = request.url2pathname(parse.urlparse(url).path)
        try:
            archive = pooch.retrieve(
                url, f"sha256:{sha256}", _ARCHIVE, cache, downloader=_fetch_url
            )
        except (OSError, ValueError) as error:
            raise OSError(f"could not download {url}: {' '.join(str(error).split())}") from None
        for split, table in _read_archive(archive).items():
            with atomic.open_file(paths[split]) as file:
                pyarrow.parquet.write_table(table, file)
    return paths["train"], paths["test"]


def _fetch_url(url: str, output: str, _: object) -> None:
    """Download or copy `url`. By default, pooch accepts no local path and has no timeout."""
    import pooch

    if "://" in url:
        downloader = pooch.FTPDownloader if url.startswith("ftp:") else pooch.HTTPDownloader
        downloader(timeout=_TIMEOUT_S)(url, output, None)
    else:
        shutil.copyfile(os.path.expanduser(url), output)


def _read_archive(path: str) -> dict[str, pa.Table]:
    """Read each split's reviews in memory, since extraction would write 100,000 small files."""
    reviews: dict[str, list[tuple[int, int, bytes]]] = {"train": [], "test": []}
    with tarfile.open(path) as archive:
        for member in archive:
            if (name := _IMDB_REVIEW.fullmatch(member.name)) and (f := archive.extractfile(member)):
                reviews[name[1]].append((int(name[2] == "pos"), int(name[3]), f.read()))
    schema = pa.schema({"label": pa.int8(), "id": pa.int32(), "text": pa.string()})
    return {
        split: pa.table(list(zip(*sorted(rows), strict=True)), schema=schema)
        for split, rows in reviews.items()
    }
