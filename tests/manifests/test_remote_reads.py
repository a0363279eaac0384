"""The number of requests and bytes that reading each file format from remote storage takes."""

import io
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import agespan
from agespan.cluster.node_check import NodeCheck
from agespan.common.hashing import compute_file_sha256, compute_sha256
from agespan.common.storage.files import open_atomic, read_limited_bytes, write_bytes
from agespan.common.storage.paths import Url, get_file_size
from agespan.config.recipe import load_recipe
from agespan.evaluation.benchmarks import is_fixed_pair_source
from agespan.evaluation.sources import FaceSource
from agespan.manifests.dataset import Dataset
from agespan.manifests.formats import recordio
from agespan.manifests.image_files import read_icc_profile
from agespan.manifests.images import check_image_header, open_image, read_photo
from agespan.manifests.shards import read_image_extents, read_shard, write_shard
from agespan.synth.driver.status import _count_manifest_rows
from agespan.weights.cache import fetch_local_copy

KIB = 2**10
MIB = 2**20


@dataclass
class Traffic:
    """Counts of all requests, of GetObject and ListObjectsV2 requests, and of downloaded bytes."""

    request_count: int = 0
    download_count: int = 0
    list_count: int = 0
    byte_count: int = 0


@contextmanager
def measure_traffic(url):
    """Count the responses that the S3 client receives. Opening a file costs one request for its size."""
    traffic = Traffic()

    def count_response(model, parsed, **_):
        traffic.request_count += 1
        if model.name == "GetObject":
            traffic.download_count += 1
            traffic.byte_count += parsed["ContentLength"]
        elif model.name == "ListObjectsV2":
            traffic.list_count += 1

    with url.open_filesystem() as (file_system, _):
        events = file_system.s3.meta.events
    events.register("after-call.s3", count_response)
    try:
        yield traffic
    finally:
        events.unregister("after-call.s3", count_response)


def make_random_bytes(byte_count, seed=0):
    return np.random.default_rng(seed).bytes(byte_count)


def encode_noise(image_format, **options):
    """Return a 600 × 600 image of random pixels, which is large in every `image_format`."""
    pixels = np.random.default_rng(0).integers(0, 256, (600, 600, 3), np.uint8)
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format, **options)
    return buffer.getvalue()


def write_records(directory, image_bytes, image_count):
    """Write a RecordIO file of random images that alternate between two identities, and return its path."""
    images = [make_random_bytes(image_bytes, seed) for seed in range(image_count)]
    with open_atomic(directory / "train.rec") as records, open_atomic(directory / "train.idx") as index:
        recordio.write_recordio(records, index, [images[::2], images[1::2]])
    return directory / "train.rec"


def make_samples(image_bytes, sample_count):
    return [
        (f"key{index}", {"jpg": make_random_bytes(image_bytes, index), "cls": b"0"}) for index in range(sample_count)
    ]


def write_random_shard(directory, image_bytes, sample_count):
    """Write a shard of `make_samples(image_bytes, sample_count)`, and return its path."""
    path = directory / "shard.tar"
    write_shard(path, make_samples(image_bytes, sample_count))
    return path


@pytest.mark.parametrize(("image_bytes", "download_count", "max_bytes"), [(5000, 1, 8 * KIB), (50_000, 2, 50_100)])
def test_reading_one_record_fetches_no_other_records(bucket, image_bytes, download_count, max_bytes):
    record_file = write_records(bucket, image_bytes, 40)
    record_paths = [path for path, _ in recordio.iter_record_labels(record_file)]
    with measure_traffic(bucket) as traffic:
        image = recordio.read_record_image(record_paths[3])
    assert image == make_random_bytes(image_bytes, seed=6)  # The first identity has the even seeds.
    assert traffic.download_count == download_count
    assert traffic.request_count == download_count + 1
    assert traffic.byte_count <= max_bytes


def test_listing_records_takes_one_pass_in_few_requests(bucket):
    record_file = write_records(bucket, 5000, 1000)
    with measure_traffic(bucket) as traffic:
        assert len(list(recordio.iter_record_labels(record_file))) == 1000
    assert traffic.download_count <= 12
    assert traffic.byte_count == get_file_size(record_file) + get_file_size(bucket / "train.idx")


def test_fingerprint_of_records_downloads_their_file_once(bucket):
    record_file = write_records(bucket, 5000, 100)
    recipe = load_recipe("demo")
    source = FaceSource.from_path(bucket, recipe)
    with measure_traffic(bucket) as traffic:
        source.compute_fingerprint(recipe)
    assert traffic.download_count == 1
    assert traffic.byte_count == get_file_size(record_file)


@pytest.mark.parametrize("read_header", [check_image_header, read_icc_profile])
@pytest.mark.parametrize("image_format", ["JPEG", "PNG", "TIFF"])
def test_photo_header_is_fetched_without_the_pixels(bucket, image_format, read_header):
    write_bytes(bucket / "photo", encode_noise(image_format))
    with measure_traffic(bucket) as traffic:
        read_header(bucket / "photo")
    assert traffic.download_count == 1
    assert traffic.byte_count == 8 * KIB


def test_photo_is_fetched_in_one_request(bucket):
    content = encode_noise("PNG")
    write_bytes(bucket / "photo", content)
    with measure_traffic(bucket) as traffic:
        assert read_photo(bucket / "photo").shape == (600, 600, 3)
    assert traffic.download_count == 1
    assert traffic.byte_count == len(content)


def test_failed_request_inside_the_decoder_is_a_storage_error(bucket):
    photo = bucket / "photo"
    write_bytes(photo, encode_noise("PNG"))

    def replace_while_reading():
        with open_image(photo, header_only=True) as image:
            write_bytes(photo, b"another version")
            image.load()

    with pytest.raises(OSError, match="photo: "):
        replace_while_reading()


def test_tar_index_skips_large_members(bucket):
    shard = write_random_shard(bucket, MIB, 8)
    with measure_traffic(bucket) as traffic:
        assert len(read_image_extents(shard)) == 8
    assert traffic.byte_count <= 10 * 8 * KIB


def test_tar_index_reads_through_small_members(bucket):
    shard = write_random_shard(bucket, 10_000, 500)
    with measure_traffic(bucket) as traffic:
        assert len(read_image_extents(shard)) == 500
    assert traffic.download_count <= 12
    assert traffic.byte_count <= get_file_size(shard)


def test_shard_scan_stops_after_the_last_selected_sample(bucket):
    shard = write_random_shard(bucket, 10_000, 500)
    samples = make_samples(10_000, 5)
    with measure_traffic(bucket) as traffic:
        assert list(read_shard(shard, {"key1", "key4"})) == [samples[1], samples[4]]
    assert traffic.byte_count <= 128 * KIB


@pytest.mark.parametrize(
    "read_whole_file",
    [
        compute_file_sha256,
        lambda url: list(read_shard(url)),
        lambda url: fetch_local_copy(str(url)),
        lambda url: read_limited_bytes(url, 10 * MIB, "a verification set"),
    ],
    ids=["hash", "shard", "model", "verification set"],
)
def test_whole_file_is_fetched_in_one_request(bucket, read_whole_file, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    shard = write_random_shard(bucket, 100_000, 30)
    with measure_traffic(bucket) as traffic:
        read_whole_file(shard)
    assert traffic.download_count == 1
    assert traffic.byte_count == get_file_size(shard)


@pytest.fixture
def dataset_with_wide_manifest(bucket):
    """A dataset whose manifest has a 4 MiB column between small ones."""
    columns = {
        "identity": [0, 1],
        "padding": [make_random_bytes(2 * MIB, seed) for seed in range(2)],
        "kind": ["synthetic", "synthetic"],
        "reason": [None, None],
        "failed_gate": [None, None],
    }
    dataset = Dataset(bucket)
    with open_atomic(dataset.manifest_path) as file:
        pq.write_table(pa.table(columns), file)
    return dataset


def test_manifest_columns_are_fetched_without_the_others(dataset_with_wide_manifest):
    with measure_traffic(dataset_with_wide_manifest.root) as traffic:
        [batch] = dataset_with_wide_manifest.iter_manifest_batches(["identity"])
    assert batch.to_pydict() == {"identity": [0, 1]}
    assert traffic.byte_count <= 72 * KIB


def test_status_fetches_only_the_columns_that_it_counts(dataset_with_wide_manifest):
    with measure_traffic(dataset_with_wide_manifest.root) as traffic:
        assert _count_manifest_rows(dataset_with_wide_manifest)["done"] == 2
    assert traffic.byte_count <= 80 * KIB


@pytest.mark.parametrize("file_name", ["unrelated.csv", "unrelated.parquet"])
def test_layout_detection_fetches_one_end_of_an_unrelated_table(bucket, file_name):
    write_bytes(bucket / "Ada/1.jpg", encode_noise("JPEG"))
    write_bytes(bucket / file_name, make_random_bytes(4 * MIB))
    with measure_traffic(bucket) as traffic:
        assert agespan.inspect(bucket)["photos"] == 1
    assert traffic.byte_count <= MIB


def test_pair_list_detection_fetches_the_first_block(bucket):
    write_bytes(bucket / "pairs.txt", b"10\t300\n" + bytes(MIB))
    with measure_traffic(bucket) as traffic:
        assert is_fixed_pair_source(bucket / "pairs.txt")
    assert traffic.byte_count == 8 * KIB


def test_node_check_fetches_one_byte_of_each_input_and_lists_nothing(bucket, tmp_path):
    sizes_by_url = {str(bucket / "train.rec"): MIB, str(bucket / "empty.jpg"): 0}
    for url, size in sizes_by_url.items():
        write_bytes(Url(url), bytes(size))
    (tmp_path / "lease").write_text("token")
    with measure_traffic(bucket) as traffic:
        NodeCheck(tmp_path / "lease", "token", sizes_by_url).check_storage_access()
    assert traffic.byte_count == 1
    assert traffic.list_count == 0


def test_http_server_without_range_requests_is_readable(tmp_path):
    content = encode_noise("JPEG", icc_profile=bytes(50_000))
    (tmp_path / "photo").write_bytes(content)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        photo = Url(f"http://127.0.0.1:{server.server_port}/photo")
        try:
            assert read_icc_profile(photo) == bytes(50_000)
            assert compute_file_sha256(photo) == compute_sha256(content)
        finally:
            server.shutdown()
