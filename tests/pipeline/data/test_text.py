"""Text files read back as they were written, or are refused at the line that is wrong."""

import csv
import gzip
import io
import json
import lzma
import zlib

import numpy as np
import pyarrow as pa
import pytest

from fieldcut import FieldcutError
from fieldcut.configs.compose import compose_job
from fieldcut.pipeline.base.cache import Cache
from fieldcut.pipeline.data.sources.files import find_files
from fieldcut.pipeline.data.sources.source import Source

PIECES = [*"abc,;|\t'\"\\#{}[]é日 ", "\n", "\r\n", "::", "007", "1.10", "2024-01-02", "True", "NULL", "9" * 25, "${x}"]
COMPRESSORS = {
    "": bytes,
    ".1": bytes,
    ".gz": gzip.compress,
    ".XZ": lzma.compress,
    ".deflate": zlib.compress,
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
}


@pytest.fixture
def read(world, tmp_path):
    def read(content, *keys, name="rows.csv", scored=()):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        source = Source(find_files(str(tmp_path / name)), compose_job("prepare", keys).data, Cache(), world, scored)
        return [
            row
            for unit in source.units
            for _, rows in source.read(unit, list(source.types))
            for row in rows.to_pylist()
        ]

    return read


def random_rows(random):
    def text():
        return "".join(random.choice(PIECES, random.integers(4))) or None

    names = [
        "label",
        *(f"c{number}{random.choice(['', '.x', ' y', ',z', 'é'])}" for number in range(random.integers(1, 5))),
    ]
    names = list(map(str, random.permutation(names)))
    return [{name: "1" if name == "label" else text() for name in names} for _ in range(random.integers(1, 60))]


@pytest.mark.parametrize("seed", range(30))
def test_any_table_in_any_dialect_reads_back_the_same(read, seed):
    random = np.random.default_rng(seed)
    rows, text, suffix = random_rows(random), io.StringIO(), str(random.choice(list(COMPRESSORS)))
    if seed % 4:
        delimiter, quoting = (
            str(random.choice(list(",\t;|\x01"))),
            int(random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
        )
        text.write(str(random.choice(["", "\ufeff", "Weekly export\r\n\r\n"])))
        csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([rows[0], *(row.values() for row in rows)])
    else:
        text.writelines(json.dumps(row, ensure_ascii=bool(seed % 8)) + "\n" for row in rows)
    assert read(COMPRESSORS[suffix](text.getvalue().encode()), name=f"part-0.c000{suffix}") == rows


@pytest.mark.parametrize(
    ("content", "keys", "first"),
    [
        ("label,q\n1,'90s\n0,x\n0,n'\n", [], "'90s"),
        ('label,q\r\n1,5" disk\n0,x\r0,y\r\n', [], '5" disk'),
        ('label, q\n1, "a, b"\n0, x\n0, y\n', [], "a, b"),
        ('label\tq\n1\t"Big" cats\n0\tx\n0\ty\n', ["data.text.quoting=none"], '"Big" cats'),
        ('label,q\n1,"a \\"b\\""\n0,x\n0,y\n', ["data.text.quoting=backslash"], 'a "b"'),
        ('label,q\n1,"a\n0,b\nc"\n0,x\n0,y\n', ["data.text.quoting=rfc4180"], "a\n0,b\nc"),
        ("1\x01a\n0\x01x\n0\x01y\n", ["data.text.columns=[label,q]", "data.text.delimiter=\\x01"], "a"),
        ("1\x01a\n0\x01x\n0\x01y\n", ["data.text.columns=[label,q]", "data.text.delimiter=\\001"], "a"),
        ("1::a: b\n0::x\n0::y\n", ["data.text.columns=[label,q]"], "a: b"),
        ("# label q\n1.0e+00 2.5e+00\n0 1\n0 2\n", [], "2.5e+00"),
        ("label:float\tq:token_seq\n1\ta b\n0\tx\n0\ty\n", [], "a b"),
        ("label;q\n1;1.234,5\n0;x\n0;y\n", ["data.text.decimal=,"], "1234.5"),
        ('label,q\n1,\\N\n0,"a\\""\n0,y\n', ["data.text.quoting=backslash"], "\\N"),
        ("label;q\n1;15,16\n0;1,2,3\n0;7\n", ["data.text.decimal=,"], "15,16"),
        ("label,q\n1,1.234\n0,0.5\n0,7\n", ["data.text.decimal=,"], "1.234"),
        ("Metric,label\nlabel,q,# views\n1,a,2\n0,x,2\n0,y,2\n", [], "a"),
        ("label;q\n1;1.234\n0;x\n0;y\n", ["data.text.decimal=,"], "1234"),
        ('{"label": 1, "q": 1.10}\n{"label": 0}\n\n{"q": "x", "label": 0}\n', [], "1.10"),
        ('{"label": 1, "q": [1, "a", 0.5]}\n{"label": 0, "q": NaN}\n{"q": true}\n', [], '[1, "a", 0.5]'),
        ('[\n{"label": 1, "q": 12345678901234567890123},\n{"label": 0}, {"label": 0}]', [], "12345678901234567890123"),
    ],
)
def test_what_each_writer_really_writes(read, content, keys, first):
    rows = read(content, *keys)
    assert (len(rows), rows[0]["q"]) == (3, first)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('label,q\n1,"a\nb"\n\n0\n', "line 5 has 1 values, where the header has 2"),
        ("label,q\n1,a\nlabel,q,os\n1,a,ios\n", "line 3 has 3 values"),
        ("label,q\n1,a\nq,label\na,1\n", "line 3 repeats the header"),
        ('label,q\n1,a\n1,"open\n0,x\n', "line 3 is not quoted.*data.text.quoting"),
        ('label\tq\n1\t"Big" cats\n', "line 2 is not quoted.*data.text.quoting=none"),
        ('label\tq\n1\t"5 inch\n0\tx\n1\ttv 40"\n', "a quote on line 2 swallows the rows up to line 4"),
        ('{"label": 1}\n{"label": 0\n', "line 2 is not JSON"),
        ('{"label": 1}\n7\n', "line 2 is not a JSON object"),
        ('{"label": 1, "site": 1}\n{"label": 0, "Site": 2}\n', "both the keys 'site' and 'Site'"),
        (b"PK\x03\x04\xff\xfe", "neither text nor Parquet"),
        ("label,q\n1,a\n".encode("utf-16-le"), "data.text.encoding"),
    ],
)
def test_a_wrong_line_is_named(read, content, message):
    with pytest.raises(FieldcutError, match=f"rows.csv.*{message}"):
        read(content)


def test_a_key_that_first_appears_late_is_a_column(read):
    rows = read('{"label": 1}\n' * 5000 + '{"label": 0, "late": "x"}\n')
    assert (rows[0], rows[-1]) == ({"label": "1", "late": None}, {"label": "0", "late": "x"})


def test_a_cut_off_compressed_file_is_refused(read):
    whole = gzip.compress(("label,q\n" + "".join(f"1,{number}\n" for number in range(9000))).encode())
    with pytest.raises(FieldcutError, match=r"Cannot read .*rows\.csv\.gz"):
        read(whole[:-300], name="rows.csv.gz")


def test_rows_to_score_find_their_header_and_keep_their_empty_rows(read):
    assert read("To score;\n\na;b\n1;2\n;\n", scored=["a", "b"]) == [{"a": "1", "b": "2"}, {"a": None, "b": None}]
