import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lmkiln.runtime.errors import KilnError

TABLE = pa.table(
    {
        "id": range(100),
        "body": pa.array([f"row {number}" for number in range(100)]).dictionary_encode(),
        "meta": [{"score": number / 4, "tags": ["a b"]} for number in range(100)],
    }
)


def write_ipc(new):
    def write(table, path):
        with new(str(path), table.schema) as writer:
            writer.write_table(table, max_chunksize=30)

    return write


WRITERS = {
    "a.parquet": lambda table, path: pq.write_table(table, path, row_group_size=10),
    "stream.arrow": write_ipc(pa.ipc.new_stream),
    "file.arrow": write_ipc(pa.ipc.new_file),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path):
    return lambda table: (WRITERS[request.param](table, tmp_path / request.param), tmp_path / request.param)[1]


def test_every_row_comes_once_with_its_number(read, write, shrink):
    shrink(BATCH_BYTES=100, RANGE_BYTES=2000, BUCKET_BYTES=1)
    path = write(TABLE)
    result = read(path, columns=["id"], numeric=["meta.score"], text="body")
    assert result.texts == TABLE["body"].to_pylist()
    assert result.columns == {"id": list(map(str, range(100))), "meta.score": [number / 4 for number in range(100)]}
    assert result.places == [f"{path.name}, row {number + 1}" for number in range(100)]
    assert (result.shards > 1) == (path.suffix == ".parquet")


def test_a_nested_column_is_not_text(read, write):
    with pytest.raises(KilnError, match="not single values"):
        read(write(TABLE), text="meta.tags")


def test_bytes_that_are_not_utf8_are_placed(read, write):
    path = write(pa.table({"text": [b"good", b"b\xffd", None]}))
    with pytest.raises(KilnError, match="row 2"):
        read(path)
    assert read(path, on_error="skip").texts == ["good", None]


def test_a_cut_file_is_explained(read, write):
    path = write(TABLE)
    path.write_bytes(path.read_bytes()[:-101])
    with pytest.raises(KilnError, match="Get it again"):
        read(path, text="body")


def test_a_table_without_rows_is_reported(read, write):
    assert "files without records" in read(write(TABLE.slice(0, 0))).report
