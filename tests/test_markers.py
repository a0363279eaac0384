"""Test the marker search in each file format, since the privacy tests pass whenever it has no match."""

import base64
import html
import io
import json
import tarfile
from urllib.parse import quote, quote_plus

import numpy as np
import onnx
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import safetensors.numpy
from PIL import Image, PngImagePlugin

from agespan.manifests.formats.recordio import write_recordio
from tests.support.markers import ENCODINGS, find_markers

MARKER = "Zoë O'Marker & co"


def write_png(file):
    metadata = PngImagePlugin.PngInfo()
    metadata.add_itxt("Author", MARKER, zip=True)
    Image.new("RGB", (1, 1)).save(file, "PNG", pnginfo=metadata)


def write_jpeg(file):
    Image.new("RGB", (1, 1)).save(file, "JPEG", xmp=MARKER.encode())


def write_data_uri(file):
    png_file = io.BytesIO()
    write_png(png_file)
    file.write(b'<img src="data:image/png;base64,' + base64.b64encode(png_file.getvalue()) + b'">')


def write_tar(file):
    content = json.dumps(MARKER).encode()
    member = tarfile.TarInfo("0.json")
    member.size = len(content)
    with tarfile.open(fileobj=file, mode="w") as archive:
        archive.addfile(member, io.BytesIO(content))


def write_npz(file):
    np.savez_compressed(file, [MARKER] * 100)


def write_parquet(file):
    pq.write_table(pa.table({"name": [MARKER * 100]}), file, compression="gzip", write_statistics=False)


def write_safetensors(file):
    file.write(safetensors.numpy.save({}, {"note": json.dumps(MARKER)}))


def write_onnx(file):
    onnx.save(onnx.ModelProto(doc_string=MARKER), file, "protobuf")


def write_records(file):
    write_recordio(file, io.BytesIO(), [[MARKER.encode()]])


ENCODED_MARKERS = {
    **{encoding: MARKER.encode(encoding) for encoding in ENCODINGS},
    "json": json.dumps(MARKER).encode(),
    "html": html.escape(MARKER).encode("ascii", "xmlcharrefreplace"),
    "url": quote(MARKER).encode(),
    "form": quote_plus(MARKER).encode(),
}
CONTAINER_WRITERS = {
    "png": write_png,
    "jpeg": write_jpeg,
    "data-uri": write_data_uri,
    "tar": write_tar,
    "npz": write_npz,
    "parquet": write_parquet,
    "safetensors": write_safetensors,
    "onnx": write_onnx,
    "recordio": write_records,
}


@pytest.mark.parametrize("encoding", ENCODED_MARKERS)
def test_marker_is_detected_in_encoded_text(tmp_path, encoding):
    (tmp_path / "file").write_bytes(ENCODED_MARKERS[encoding])
    assert find_markers(tmp_path, [MARKER, "Absent marker"]) == [("file", MARKER)]


@pytest.mark.parametrize("container", CONTAINER_WRITERS)
def test_marker_is_detected_in_container(tmp_path, container):
    with (tmp_path / "file").open("w+b") as file:
        CONTAINER_WRITERS[container](file)
    assert find_markers(tmp_path, [MARKER, "Absent marker"]) == [("file", MARKER)]
