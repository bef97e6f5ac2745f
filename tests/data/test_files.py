import bz2
import gzip
import io
import lzma
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pytest

from rowax._src.data import files
from rowax._src.messages import format_flags

REVIEWS = {
    "gb18030": "房间很干净，服务也好。\n等了两个小时，饭都凉了。\n",  # noqa: RUF001
    "big5": "房間很乾淨，服務也好。\n等了兩個小時，飯都涼了。\n",  # noqa: RUF001
    "shift_jis": "部屋はとてもきれいで、サービスも良かったです。\n二時間も待たされました。\n",
    "cp949": "방이 정말 깨끗하고 서비스도 좋았어요.\n",
    "cp1251": "Отличный фильм, всем советую.\nОчень скучно и долго.\n",  # noqa: RUF001
    "cp1254": "Çok güzel bir film, bayıldım.\nSıkıcı ve gereksiz uzun olmuş.\n",  # noqa: RUF001
    "cp1252": "Het bestand is geïnstalleerd en beëindigd.\nUn café très naïf.\n",
    "cp1250": "Świetny film, bardzo śmieszny i wciągający.\n",
    "iso-8859-2": "Świetny film, bardzo śmieszny i wciągający.\n",
    "iso-8859-5": "Отличный фильм, всем советую.\n",
    "iso-8859-7": "Άριστη ταινία, πολύ ωραία ιστορία.\n",
    "iso-8859-15": "Un très bon film, à voir. Le cœur de l'œuvre coûte 5 €.\n",
    "cp866": "Отличный фильм, всем советую.\n",
    "cp850": "Größe und Qualität sind schön, für Übungen geeignet.\n",
    "mac-roman": "Un très bon film, à voir. Je me suis ennuyé du début à la fin.\n",
    "utf-8-sig": "déjà vu 😡\n",
    "utf-16": "déjà vu 😡\n",
    "utf-16-le": "a fine film\na dull one\n",
    "utf-32": "déjà vu 😡\n",
}
COMPRESSORS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def read(tmp_path):
    def read(data, **options):
        (tmp_path / "data.gz").write_bytes(data)  # The suffix is ignored.
        return files.read_text(tmp_path / "data.gz", **options)

    return read


@pytest.mark.parametrize("encoding", REVIEWS)
def test_the_encoding_is_detected_even_after_much_ascii(read, encoding):
    for text in REVIEWS[encoding], "plain words\n" * 30_000 + REVIEWS[encoding]:
        assert read(text.encode(encoding)) == text


CHARDET_LIMIT = pytest.mark.xfail(strict=True, reason="chardet selects another code page")


@pytest.mark.parametrize(
    "text",
    [
        "Het bestand is geïnstalleerd en beëindigd\n" * 9,
        pytest.param("Il film è bello ma il finale è lento", marks=CHARDET_LIMIT),
        pytest.param("café\nnaïve\n", marks=CHARDET_LIMIT),
    ],
)
def test_western_text_with_few_accents_is_cp1252(read, text):
    assert read(text.encode("cp1252")) == text


@CHARDET_LIMIT
@pytest.mark.parametrize("encoding", ["utf-8", "gb18030"])
def test_a_corrupt_byte_in_the_detection_sample_is_reported(read, encoding):
    with pytest.raises(ValueError, match="`encoding=`"):
        read(REVIEWS["gb18030"].encode(encoding) + b"\xff\n")


@pytest.mark.parametrize(
    "text", ["OTTO é\n", "GIF89a é", '<meta charset="iso-8859-1">é', "word " * 50 + "\0\né"]
)
def test_valid_utf8_is_decoded_regardless_of_content(read, text):
    assert read(text.encode()) == text


def test_a_block_boundary_inside_a_character_does_not_affect_detection(read, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 4)
    assert read("café au lait\n".encode()) == "café au lait\n"


def test_an_explicit_encoding_overrides_detection(read):
    assert read("é".encode(), encoding="latin-1") == "Ã©"
    with pytest.raises(ValueError, match="'klingon' is not an encoding") as raised:
        read(b"", encoding="klingon")
    assert "Set --encoding to" in format_flags(str(raised.value))


@pytest.mark.parametrize("block", [16, 2**22])
@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_corrupt_byte_is_reported_with_its_line(read, monkeypatch, block, end):
    monkeypatch.setattr(files, "_BLOCK_BYTES", block)
    for encoding in "utf-8", "gb18030":
        start = f"one{end}café{end}{end}a longer line{end}b".encode(encoding)
        with pytest.raises(ValueError, match=f"data.gz:5: cannot decode this line as {encoding}"):
            read(start + b"\xff\n", encoding=encoding)


def test_a_corrupt_byte_after_the_detection_sample_is_reported(read):
    with pytest.raises(ValueError, match=r"data\.gz:20001: cannot decode this line as utf-8"):
        read("un très bon film\n".encode() * 20_000 + b"caf\xe9\n")


def test_binary_data_is_rejected(read):
    for data in np.arange(500).tobytes(), np.random.default_rng(0).bytes(2000):
        with pytest.raises(ValueError, match=r"not text in a known encoding.*`encoding=`"):
            read(data)


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compressed_files_are_decompressed_and_verified(read, compression):
    text = "".join(f"línea {i}\n" for i in range(200))
    compressed = COMPRESSORS[compression](text.encode())
    assert read(compressed) == text and read(compressed * 2) == text * 2
    with pytest.raises(ValueError, match=r"data\.gz: the compressed data is corrupt or truncated"):
        read(compressed[:-9])


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_a_corrupt_later_stream_never_truncates_the_text(read, compression):
    text = "a fine film\n" * 50
    stream = COMPRESSORS[compression](text.encode())
    # This zstd frame has no checksum, so only its header is verified.
    for index in range(4 if compression == "zstd" else len(stream)):
        corrupt = stream[:index] + bytes([stream[index] ^ 255]) + stream[index + 1 :]
        try:
            assert read(stream + corrupt + stream) == text * 3  # Such as gzip's timestamp.
        except ValueError as error:
            assert "the compressed data is corrupt" in str(error)
    for suffix in stream[:1], stream[:12], b"an appended line\n":
        with pytest.raises(ValueError, match="the compressed data is corrupt"):
            read(stream + suffix)


def test_skippable_frames_and_stream_padding_are_ignored(read):
    skippable_frame = b"\x5a\x2a\x4d\x18\x02\0\0\0xy"
    assert read((skippable_frame + COMPRESSORS["zstd"](b"line\n")) * 2) == "line\n" * 2
    assert read((lzma.compress(b"line\n") + bytes(8)) * 2) == "line\n" * 2


@pytest.mark.parametrize("compression", COMPRESSORS)
def test_streams_larger_than_the_read_buffer(compression):
    lines = [str(value) for value in np.random.default_rng(0).integers(2**60, size=12_000)]
    stream = COMPRESSORS[compression]("".join(f"{line}\n" for line in lines).encode())
    assert list(files.read_lines(io.BytesIO(stream * 2))) == lines * 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_lines_are_the_same_wherever_blocks_end(monkeypatch, encoding):
    data = "é😡\r\n\rb\u2028c\x85\r\r\nlong line\n\nlast\r".encode(encoding)
    for size in range(1, len(data) + 1):
        monkeypatch.setattr(files, "_BLOCK_BYTES", size)
        lines = list(files.read_lines(io.BytesIO(data), encoding=encoding))
        assert lines == ["é😡", "", "b\u2028c\x85", "long line", "", "last"]


def test_the_readers_load_without_jax():
    modules = ["data.labelled", "data.vectors", "data.samples", "program.manifest"]
    script = "".join(f"import rowax._src.{module}\n" for module in modules)
    script += "import sys; assert not {'jax', 'chardet'} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", script], check=True)
